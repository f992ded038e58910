//! Starts ferry's own threads.

use std::ffi::{c_char, c_int, c_void};
use std::io;
use std::thread::{Builder, JoinHandle};

use nix::sys::signal::{SigSet, SigmaskHow};

/// The thread blocks every signal, so that the program's handlers run where the program expects them.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    let before = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let thread = Builder::new().name(name.into()).stack_size(256 << 10).spawn(|| {
        tell_sanitizer(c"AnnotateIgnoreWritesBegin");
        work();
        tell_sanitizer(c"AnnotateIgnoreWritesEnd");
    });
    before.thread_set_mask()?;
    thread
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
