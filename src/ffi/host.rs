//! Calls back into the host.

use std::ffi::{c_char, c_void};
use std::mem::offset_of;
use std::ptr::{null, null_mut, with_exposed_provenance_mut as pointer};

use super::types::{FERRY_NO_PEER, c_text};
use crate::engine::{Block, Endpoint, Host, Identity, Request};
use crate::transport::{Caller, PeerId};

#[repr(C)]
#[allow(dead_code, reason = "the host makes these")]
pub enum FerryIdentity {
    /// The caller's process group has not been introduced yet.
    Unknown,
    /// This process has finished with the caller.
    Finished,
    Known,
}

/// Bytes of a window.
#[repr(C)]
pub struct FerryBlock {
    pub offset: u64,
    pub len: usize,
}
const _: () = assert!(
    size_of::<FerryBlock>() == size_of::<Block>() && offset_of!(Block, len) == offset_of!(FerryBlock, len)
);

/// None of these may call ferry. The first five may be called by ferry's own thread, at any time but during a
/// pause: see `ferry_pause_background`. The others are called only from within a call of the host's.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct FerryHost {
    /// Fills `into` with exactly the next `len` bytes of a scattered send.
    pub pack: unsafe extern "C" fn(request: *mut c_void, into: *mut c_void, len: usize),
    /// Stores exactly the next `len` bytes of a scattered receive.
    pub unpack: unsafe extern "C" fn(request: *mut c_void, from: *const c_void, len: usize),
    /// The next three are for windows, and may be null in a host that opens none. This one lists the next blocks of a
    /// scattered target, up to `most` bytes and `room` blocks, and returns how many.
    pub locate: Option<
        unsafe extern "C" fn(
            request: *mut c_void,
            most: usize,
            blocks: *mut FerryBlock,
            room: usize,
        ) -> usize,
    >,
    /// Combines `len` bytes of packed elements with those in `into`. Neither need be aligned.
    pub reduce: Option<unsafe extern "C" fn(recipe: u64, from: *const c_void, into: *mut c_void, len: usize)>,
    /// Takes, or lets go, what keeps accumulates apart in all the processes that map a window.
    pub guard: Option<unsafe extern "C" fn(window: u16, is_held: bool)>,
    /// Whether a posted receive should fail now that this process has.
    pub depends_on: unsafe extern "C" fn(request: *mut c_void, endpoint: *mut c_void) -> bool,
    /// Finds the endpoint of a rank in a group, and its peer if it has one. With a null group, `number` is the
    /// tag of a port, and the endpoint is a new one.
    pub identify: unsafe extern "C" fn(
        group: *const c_char,
        number: u32,
        endpoint: *mut *mut c_void,
        peer: *mut u32,
    ) -> FerryIdentity,
    /// An endpoint that had no peer has called, and has this one now.
    pub bind: unsafe extern "C" fn(endpoint: *mut c_void, peer: u32),
}

const WINDOWS: &str = "a host that opens windows has their callbacks";

impl Host for FerryHost {
    fn pack(&mut self, request: Request, into: &mut [u8]) {
        // SAFETY: the request is the host's own and has not ended, and the slice is valid for its length.
        unsafe { (self.pack)(pointer(request.0), into.as_mut_ptr().cast(), into.len()) }
    }

    fn unpack(&mut self, request: Request, from: &[u8]) {
        // SAFETY: as in `pack`.
        unsafe { (self.unpack)(pointer(request.0), from.as_ptr().cast(), from.len()) }
    }

    fn locate(&mut self, request: Request, most: usize, blocks: &mut [Block]) -> usize {
        // SAFETY: as in `pack`.
        unsafe {
            self.locate.expect(WINDOWS)(pointer(request.0), most, blocks.as_mut_ptr().cast(), blocks.len())
        }
    }

    fn reduce(&mut self, recipe: u64, from: &[u8], into: &mut [u8]) {
        assert_eq!(from.len(), into.len());
        // SAFETY: both slices are valid for that length, and the recipe is one that the host made at the origin.
        unsafe {
            self.reduce.expect(WINDOWS)(recipe, from.as_ptr().cast(), into.as_mut_ptr().cast(), from.len())
        }
    }

    fn guard(&mut self, window: u16, is_held: bool) {
        // SAFETY: the window is open.
        unsafe { self.guard.expect(WINDOWS)(window, is_held) }
    }

    fn depends_on(&mut self, request: Request, endpoint: Endpoint) -> bool {
        // SAFETY: both are the host's own, and it has withdrawn neither.
        unsafe { (self.depends_on)(pointer(request.0), pointer(endpoint.0)) }
    }

    fn identify(&mut self, caller: &Caller) -> Identity {
        let (group, number) = match caller {
            Caller::Rank { group, rank } => (Some(c_text(group)), *rank),
            Caller::Port { tag } => (None, *tag),
        };
        let (mut endpoint, mut peer) = (null_mut(), FERRY_NO_PEER);
        // SAFETY: the string and both results outlive the call.
        match unsafe {
            (self.identify)(group.as_ref().map_or(null(), |it| it.as_ptr()), number, &mut endpoint, &mut peer)
        } {
            FerryIdentity::Unknown => Identity::Unknown,
            FerryIdentity::Finished => Identity::Finished,
            FerryIdentity::Known => Identity::Known(
                Endpoint(endpoint.expose_provenance()),
                (peer != FERRY_NO_PEER).then_some(PeerId(peer)),
            ),
        }
    }

    fn bind(&mut self, endpoint: Endpoint, peer: PeerId) {
        // SAFETY: `identify` has just returned this endpoint.
        unsafe { (self.bind)(pointer(endpoint.0), peer.0) }
    }
}
