//! The user's side of a message.

use std::ptr::NonNull;

/// What is left of a buffer that the user has lent to an operation: either plain bytes, or a number of bytes
/// that only the host can pack and unpack.
#[derive(Debug)]
pub struct Buffer<const IS_WRITABLE: bool> {
    start: Option<NonNull<u8>>,
    len: usize,
}

/// Its bytes may be read-only, or shared with other sends.
pub type SendBuffer = Buffer<false>;
pub type ReceiveBuffer = Buffer<true>;

// SAFETY: the bytes are lent to the operation, not to the thread that started it.
unsafe impl<const IS_WRITABLE: bool> Send for Buffer<IS_WRITABLE> {}

impl<const IS_WRITABLE: bool> Buffer<IS_WRITABLE> {
    /// # Safety
    /// The bytes must stay valid, and be left alone by their owner, until the operation ends. Those of a
    /// [`ReceiveBuffer`] must be writable, and its alone. `start` may be null if `len` is 0.
    #[inline]
    pub unsafe fn contiguous(start: *mut u8, len: usize) -> Self {
        Self { start: Some(NonNull::new(start).unwrap_or(NonNull::dangling())), len }
    }

    pub fn scattered(len: usize) -> Self {
        Self { start: None, len }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn address(&self) -> Option<usize> {
        self.start.map(|start| start.as_ptr().expose_provenance())
    }

    /// Takes the first `len` bytes, or all if there are fewer.
    #[inline]
    pub fn split_off_front(&mut self, len: usize) -> Self {
        let front = Self { start: self.start, len: len.min(self.len) };
        // SAFETY: the step stays within the buffer, or just past its end.
        self.start = self.start.map(|start| unsafe { start.add(front.len) });
        self.len -= front.len;
        front
    }

    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }
}

impl SendBuffer {
    #[inline]
    pub fn bytes(&self) -> Option<&[u8]> {
        // SAFETY: `contiguous` was promised that these bytes are valid and that nobody changes them.
        self.start.map(|start| unsafe { std::slice::from_raw_parts(start.as_ptr(), self.len) })
    }
}

impl ReceiveBuffer {
    #[inline]
    pub fn bytes_mut(&mut self) -> Option<&mut [u8]> {
        // SAFETY: `contiguous` was promised that these bytes are writable and this buffer's alone.
        self.start.map(|start| unsafe { std::slice::from_raw_parts_mut(start.as_ptr(), self.len) })
    }
}

/// `copy_from_slice`, for which the commonest size is not worth a call to `memcpy`.
#[inline(always)]
pub fn copy_small(into: &mut [u8], from: &[u8]) {
    match (<&mut [u8; 8]>::try_from(&mut *into), <&[u8; 8]>::try_from(from)) {
        (Ok(into), Ok(from)) => *into = *from,
        _ => into.copy_from_slice(from),
    }
}
