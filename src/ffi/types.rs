//! The C side's view of messages and text.

use std::ffi::c_void;

use crate::engine::{Envelope, Fault, Status};
use crate::memory::Buffer;

/// A source or tag that matches any.
pub const FERRY_ANY: i32 = -1;
/// The peer that stands for this process itself.
pub const FERRY_SELF: u32 = 0;
const _: () = assert!(FERRY_SELF == crate::transport::PeerId::OWN.0);
/// Stands where a peer's id would, for a process that has not been contacted.
pub const FERRY_NO_PEER: u32 = 0xffff_ffff;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct FerryEnvelope {
    pub source: i32,
    pub tag: i32,
    /// Only 16 bits count. A full word spares the C side a trip through the stack.
    pub context: u32,
}

impl From<FerryEnvelope> for Envelope {
    #[inline]
    fn from(FerryEnvelope { source, tag, context }: FerryEnvelope) -> Self {
        Self { context: context as u16, source, tag }
    }
}

/// `size` is the message's, which may exceed the buffer's.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct FerryStatus {
    pub source: i32,
    pub tag: i32,
    pub size: usize,
}

impl From<Status> for FerryStatus {
    #[inline]
    fn from(Status { source, tag, size }: Status) -> Self {
        Self { source, tag, size }
    }
}

/// Of something on a window.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum FerryOutcome {
    Done,
    Pending,
    OutOfRange,
    Lost,
    Stopped,
}

impl From<Option<Fault>> for FerryOutcome {
    fn from(fault: Option<Fault>) -> Self {
        match fault {
            None => Self::Done,
            Some(Fault::Range) => Self::OutOfRange,
            Some(Fault::Lost) => Self::Lost,
        }
    }
}

/// The user's bytes. With a null `start`, they are scattered, and go through the host's `pack` or `unpack`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct FerryBuffer {
    pub start: *mut c_void,
    pub len: usize,
}

impl FerryBuffer {
    /// # Safety
    /// As for [`Buffer::contiguous`], unless `start` is null.
    #[inline]
    pub(super) unsafe fn lend<const IS_WRITABLE: bool>(self) -> Buffer<IS_WRITABLE> {
        if self.start.is_null() {
            return Buffer::scattered(self.len);
        }
        // SAFETY: the caller's promise.
        unsafe { Buffer::contiguous(self.start.cast(), self.len) }
    }

    /// `None` if they are scattered.
    ///
    /// # Safety
    /// The bytes must be readable and left unchanged for `'a`, unless `start` is null.
    #[inline]
    pub(super) unsafe fn bytes<'a>(self) -> Option<&'a [u8]> {
        if self.start.is_null() {
            return self.empty();
        }
        // SAFETY: the caller's promise.
        Some(unsafe { std::slice::from_raw_parts(self.start.cast(), self.len) })
    }

    #[cold]
    fn empty(self) -> Option<&'static [u8]> {
        (self.len == 0).then_some(&[])
    }
}

/// # Safety
/// `text` must be null or a C string.
pub(super) unsafe fn text(text: *const std::ffi::c_char) -> Option<String> {
    // SAFETY: the caller's promise.
    (!text.is_null()).then(|| unsafe { std::ffi::CStr::from_ptr(text) }.to_string_lossy().into_owned())
}

pub(super) fn c_text(text: &str) -> std::ffi::CString {
    std::ffi::CString::new(text.replace('\0', " ")).unwrap_or_default()
}
