//! Starts ferry's own threads.

use std::ffi::{c_char, c_int, c_void};
use std::io;
use std::thread::{Builder, JoinHandle};

use nix::sys::signal::{SigSet, SigmaskHow};

/// The thread blocks every signal, so that the program's handlers run where the program expects them.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    let before = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let thread =
        Builder::new().name(name.into()).stack_size((256 << 10) + thread_local_bytes()).spawn(|| {
            tell_sanitizer(c"AnnotateIgnoreWritesBegin");
            work();
            tell_sanitizer(c"AnnotateIgnoreWritesEnd");
        });
    before.thread_set_mask()?;
    thread
}

/// glibc takes these out of a thread's stack, and a Fortran program can have megabytes of them.
fn thread_local_bytes() -> usize {
    unsafe extern "C" fn add(object: *mut libc::dl_phdr_info, _: usize, total: *mut c_void) -> c_int {
        // SAFETY: the loader passes an object with this many headers, and the total that it was given.
        unsafe {
            let headers = std::slice::from_raw_parts((*object).dlpi_phdr, (*object).dlpi_phnum.into());
            let sizes = headers.iter().filter(|it| it.p_type == libc::PT_TLS).map(|it| it.p_memsz as usize);
            *total.cast::<usize>() += sizes.sum::<usize>();
        }
        0
    }
    let mut total = 0usize;
    // SAFETY: the total outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut total).cast()) };
    total
}

/// From Linux 6.12, a thread with a shorter time slice than the running one's takes the core when it wakes. Its share of
/// the core stays the same. Older kernels overlook the request.
pub fn ask_for_short_turns() {
    const SHORTEST_SLICE_NANOSECONDS: u64 = 100_000;
    // SAFETY: the structure is plain data, and both calls are given its size.
    unsafe {
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        if libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size_of_val(&attributes), 0) == 0 {
            attributes.sched_runtime = SHORTEST_SLICE_NANOSECONDS;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}

/// ThreadSanitizer sees this thread's calls of `memcpy` and `free`, but not ferry's locks, and would report races.
/// It has one switch for reads and writes.
fn tell_sanitizer(annotation: &std::ffi::CStr) {
    type Annotation = unsafe extern "C" fn(file: *const c_char, line: c_int);
    // SAFETY: the name is a C string, and a function by either name has this type. Null becomes `None`.
    unsafe {
        let found = libc::dlsym(libc::RTLD_DEFAULT, annotation.as_ptr());
        if let Some(annotate) = std::mem::transmute::<*mut c_void, Option<Annotation>>(found) {
            annotate(c"ferry".as_ptr(), 0);
        }
    }
}
