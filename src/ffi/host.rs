//! Calls back into the host.

use std::ffi::{CStr, c_char, c_void};
use std::mem::offset_of;
use std::ptr::{null, null_mut, with_exposed_provenance_mut as pointer};

use super::types::{FERRY_NO_PEER, c_text};
use crate::diagnosis::Names;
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
/// pause: see `ferry_pause_background`. The last three may be called by any thread, for as long as a context is attached.
/// The others are called only from within a call of the host's.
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
    /// The peer that a posted receive names, or `FERRY_NO_PEER`.
    pub source_of: unsafe extern "C" fn(request: *mut c_void) -> u32,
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
    /// Writes the name of the program's communicator that a context belongs to, as a C string. False if there is none.
    pub name_context: unsafe extern "C" fn(context: u16, name: *mut c_char, room: usize) -> bool,
    /// Of a member of a context's communicator. Negative if it is none of this job's.
    pub world_rank: unsafe extern "C" fn(context: u16, rank: i32) -> i32,
    /// The kind of collective step that uses a tag, as a string that lasts; or null.
    pub collective_step: unsafe extern "C" fn(tag: i32) -> *const c_char,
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

    fn source_of(&mut self, request: Request) -> Option<PeerId> {
        // SAFETY: it is the host's own, and has not been withdrawn.
        Some(unsafe { (self.source_of)(pointer(request.0)) }).filter(|&it| it != FERRY_NO_PEER).map(PeerId)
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

impl Names for FerryHost {
    fn communicator(&self, context: u16) -> Option<String> {
        let mut name = [0u8; 192];
        // SAFETY: the buffer has this much room, and the host takes any context.
        let is_known = unsafe { (self.name_context)(context, name.as_mut_ptr().cast(), name.len()) };
        CStr::from_bytes_until_nul(&name).ok().filter(|_| is_known).map(|it| it.to_string_lossy().into())
    }

    fn world_rank(&self, context: u16, rank: i32) -> Option<u32> {
        // SAFETY: the host takes any context and any rank.
        unsafe { (self.world_rank)(context, rank) }.try_into().ok()
    }

    fn collective_step(&self, tag: i32) -> Option<&'static str> {
        // SAFETY: the host takes any tag, and returns null or a C string that lasts.
        unsafe {
            let step = (self.collective_step)(tag);
            (!step.is_null()).then(|| CStr::from_ptr(step).to_str().ok())?
        }
    }
}
