//! The user's side of a window: memory that others may read and write at any time.

use std::collections::BTreeMap;
use std::ptr::with_exposed_provenance_mut;

use super::buffer::Buffer;

/// Bytes that the user has put in a window.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    start: usize,
    len: usize,
}

impl Span {
    /// # Safety
    /// The bytes must stay readable and writable for as long as the engine may use them: until they are detached, or
    /// their window is closed. Whoever else uses them must keep to MPI's rules against conflicting accesses.
    pub unsafe fn new(start: *mut u8, len: usize) -> Self {
        Self { start: start.expose_provenance(), len }
    }

    pub fn addresses(self) -> std::ops::Range<usize> {
        self.start..self.start + self.len
    }
}

pub enum Exposed {
    /// Addressed from its start.
    Fixed(Span),
    /// Addressed absolutely. These are the ends of the spans that begin at each address, and they may overlap.
    Dynamic(BTreeMap<usize, Vec<usize>>),
}

impl Exposed {
    pub fn attach(&mut self, span: Span) {
        if let Self::Dynamic(spans) = self {
            spans.entry(span.start).or_default().push(span.addresses().end);
        }
    }

    pub fn detach(&mut self, start: usize) {
        if let Self::Dynamic(spans) = self
            && spans.get_mut(&start).is_some_and(|ends| ends.pop().is_some() && ends.is_empty())
        {
            spans.remove(&start);
        }
    }

    /// `None` unless all of the bytes are in the window.
    #[inline]
    pub fn at<const IS_WRITABLE: bool>(&self, offset: u64, len: usize) -> Option<Buffer<IS_WRITABLE>> {
        let offset = usize::try_from(offset).ok()?;
        let end = offset.checked_add(len)?;
        let address = match self {
            Self::Fixed(span) => (end <= span.len).then(|| span.start + offset)?,
            Self::Dynamic(spans) => {
                let mut covered = offset;
                while covered < end {
                    covered = *spans
                        .range(..=covered)
                        .rev()
                        .flat_map(|(_, ends)| ends)
                        .find(|&&it| it > covered)?;
                }
                offset
            }
        };
        // SAFETY: the bytes lie in spans, for which `Span::new` was promised this.
        Some(unsafe { Buffer::contiguous(with_exposed_provenance_mut(address), len) })
    }
}
