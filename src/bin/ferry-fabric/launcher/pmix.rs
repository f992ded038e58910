//! PMIx, as Open MPI's `mpirun` speaks it. Its library is loaded only when needed, so MPICH needs none.
//!
//! The types are those of the PMIx standard's ABI.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::io::{Error, Result};
use std::ptr::{null, null_mut};

use super::{Job, Rank, Store};

const LIBRARY: &CStr = c"libpmix.so.2";
const WHOLE_JOB: u32 = u32::MAX - 1;
const GLOBAL_SCOPE: u8 = 3;
const BOOL: u16 = 1;
const STRING: u16 = 3;
const UINT32: u16 = 14;

#[repr(C)]
#[derive(Clone, Copy)]
struct Process {
    namespace: [u8; 256],
    rank: u32,
}

#[repr(C)]
union Data {
    flag: bool,
    string: *const c_char,
    uint32: u32,
    largest_member: [usize; 3],
}

#[repr(C)]
struct Value {
    kind: u16,
    data: Data,
}

#[repr(C)]
struct Info {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

impl Info {
    fn flag(name: &str) -> Self {
        let mut key = [0; _];
        key[..name.len()].copy_from_slice(name.as_bytes());
        Self { key, flags: 0, value: Value { kind: BOOL, data: Data { flag: true } } }
    }
}

struct Library {
    init: unsafe extern "C" fn(*mut Process, *const Info, usize) -> c_int,
    put: unsafe extern "C" fn(u8, *const c_char, *const Value) -> c_int,
    commit: unsafe extern "C" fn() -> c_int,
    fence: unsafe extern "C" fn(*const Process, usize, *const Info, usize) -> c_int,
    get: unsafe extern "C" fn(*const Process, *const c_char, *const Info, usize, *mut *mut Value) -> c_int,
    finalize: unsafe extern "C" fn(*const Info, usize) -> c_int,
}

/// # Safety
/// `library` must be open, and `F` the type of a pointer to its function of this name.
unsafe fn function<F>(library: *mut c_void, name: &CStr) -> Result<F> {
    // SAFETY: the caller's promise.
    let found = unsafe { std::mem::transmute_copy::<_, Option<F>>(&libc::dlsym(library, name.as_ptr())) };
    found.ok_or_else(|| Error::other(format!("{LIBRARY:?} has no {name:?}")))
}

impl Library {
    /// It stays loaded, as it runs a thread.
    fn load() -> Result<Self> {
        // SAFETY: the name is a C string. The library's own plug-ins need its symbols to be global.
        let library = unsafe { libc::dlopen(LIBRARY.as_ptr(), libc::RTLD_NOW | libc::RTLD_GLOBAL) };
        if library.is_null() {
            // SAFETY: a failed dlopen leaves a C string.
            let why = unsafe { CStr::from_ptr(libc::dlerror()) }.to_string_lossy();
            return Err(Error::other(format!("{why}. Install PMIx, or add its folder to LD_LIBRARY_PATH")));
        }
        // SAFETY: each field has the type that pmix.h gives its function.
        unsafe {
            Ok(Self {
                init: function(library, c"PMIx_Init")?,
                put: function(library, c"PMIx_Put")?,
                commit: function(library, c"PMIx_Commit")?,
                fence: function(library, c"PMIx_Fence")?,
                get: function(library, c"PMIx_Get")?,
                finalize: function(library, c"PMIx_Finalize")?,
            })
        }
    }
}

fn check(call: &str, status: c_int) -> Result<()> {
    if status == 0 { Ok(()) } else { Err(Error::other(format!("{call} has failed with status {status}"))) }
}

pub struct Pmix {
    library: Library,
    own: Process,
}

impl Pmix {
    pub fn join() -> Result<(Self, Job)> {
        let (library, mut own) = (Library::load()?, Process { namespace: [0; _], rank: 0 });
        // SAFETY: it fills in one process, and is given no directives.
        check("PMIx_Init", unsafe { (library.init)(&mut own, null(), 0) })?;
        let pmix = Self { library, own };
        let name = CStr::from_bytes_until_nul(&own.namespace).map_err(Error::other)?.to_string_lossy().into();
        let size = pmix.look_up(WHOLE_JOB, c"pmix.job.size")?.parse().map_err(Error::other)?;
        Ok((pmix, Job { name, rank: own.rank as Rank, size }))
    }

    /// A string or a number, as text.
    fn look_up(&self, rank: u32, key: &CStr) -> Result<String> {
        let (owner, mut value) = (Process { rank, ..self.own }, null_mut());
        // SAFETY: it reads the process and the key, and is given no directives.
        check("PMIx_Get", unsafe { (self.library.get)(&owner, key.as_ptr(), null(), 0, &mut value) })?;
        // SAFETY: the value and its string are now ours, from malloc, and its kind says which member is set.
        let text = unsafe {
            let text = match *value {
                Value { kind: UINT32, data: Data { uint32 } } => Some(uint32.to_string()),
                Value { kind: STRING, data: Data { string } } if !string.is_null() => {
                    let text = CStr::from_ptr(string).to_string_lossy().into_owned();
                    libc::free(string.cast_mut().cast());
                    Some(text)
                }
                _ => None,
            };
            libc::free(value.cast());
            text
        };
        text.ok_or_else(|| Error::other(format!("{key:?} has an unexpected type")))
    }
}

impl Store for Pmix {
    fn longest_value(&self) -> usize {
        usize::MAX
    }

    fn put(&mut self, key: &str, value: &str) -> Result<()> {
        let (key, text) = (CString::new(key)?, CString::new(value)?);
        let value = Value { kind: STRING, data: Data { string: text.as_ptr() } };
        // SAFETY: it copies the key and the value, which both outlive the call.
        check("PMIx_Put", unsafe { (self.library.put)(GLOBAL_SCOPE, key.as_ptr(), &value) })?;
        // SAFETY: the library has been initialised.
        check("PMIx_Commit", unsafe { (self.library.commit)() })
    }

    fn get(&mut self, owner: Rank, key: &str) -> Result<String> {
        self.look_up(owner as u32, &CString::new(key)?)
    }

    fn fence(&mut self, shares: bool) -> Result<()> {
        let collect = Info::flag("pmix.collect");
        let (directives, count) = if shares { (&raw const collect, 1) } else { (null(), 0) };
        // SAFETY: no process means the whole job, and there are `count` directives.
        check("PMIx_Fence", unsafe { (self.library.fence)(null(), 0, directives, count) })
    }

    fn leave(&mut self) -> Result<()> {
        // SAFETY: it is given no directives.
        check("PMIx_Finalize", unsafe { (self.library.finalize)(null(), 0) })
    }
}
