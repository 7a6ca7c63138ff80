//! Stands between the library under test and libibverbs, to force queue pairs into error behind its back.
#![expect(unsafe_code, reason = "replaces two of libibverbs' functions, and calls the real ones")]

use std::ffi::{CStr, c_int, c_void};
use std::sync::Mutex;

const MASK_STATE: c_int = 1;
const STATE_RTS: u32 = 3;
const STATE_ERR: u32 = 6;

type Modify = unsafe extern "C" fn(*mut c_void, *mut u32, c_int) -> c_int;
type Destroy = unsafe extern "C" fn(*mut c_void) -> c_int;

/// The queue pairs that have reached RTS and still exist, oldest first.
static READY: Mutex<Vec<usize>> = Mutex::new(Vec::new());

/// # Safety
/// `F` is the function's type.
unsafe fn real<F>(name: &CStr) -> F {
    // SAFETY: the name is a C string, and the caller vouches for the type.
    unsafe {
        let symbol = libc::dlsym(libc::RTLD_NEXT, name.as_ptr());
        assert!(!symbol.is_null());
        std::mem::transmute_copy(&symbol)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_modify_qp(pair: *mut c_void, attributes: *mut u32, mask: c_int) -> c_int {
    // SAFETY: the arguments are the caller's, and the attributes begin with the state.
    let (state, status) =
        unsafe { (*attributes, real::<Modify>(c"ibv_modify_qp")(pair, attributes, mask)) };
    if state == STATE_RTS {
        let mut ready = READY.lock().unwrap();
        ready.retain(|&known| known != pair.addr());
        ready.push(pair.expose_provenance());
    }
    status
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_destroy_qp(pair: *mut c_void) -> c_int {
    READY.lock().unwrap().retain(|&known| known != pair.addr());
    // SAFETY: the argument is the caller's.
    unsafe { real::<Destroy>(c"ibv_destroy_qp")(pair) }
}

/// Moves the `nth` of the queue pairs that are ready to ERROR, counting round and round.
pub fn force_error(nth: usize) {
    let (ready, mut attributes) = (READY.lock().unwrap(), [0_u64; 32]);
    let (pair, start) = (
        std::ptr::with_exposed_provenance_mut(ready[nth % ready.len()]),
        attributes.as_mut_ptr().cast::<u32>(),
    );
    // SAFETY: the lock keeps the pair from being destroyed, and the array is larger than the attributes.
    let status = unsafe {
        start.write(STATE_ERR);
        real::<Modify>(c"ibv_modify_qp")(pair, start, MASK_STATE)
    };
    assert_eq!(status, 0);
}

/// Has the `nth` of them do an RDMA write with immediate data, which the library itself never does.
pub fn write_with_immediate(nth: usize, to: pollmode::rdma::Remote, bytes: &[u8]) {
    type Post = unsafe extern "C" fn(*const usize, *const [u64; 16], *mut usize) -> c_int;
    /// In words, where `struct ibv_context` has `post_send`.
    const POST_SEND: usize = 26;
    const WRITE_WITH_IMMEDIATE: u64 = 1;
    const INLINE: u64 = 8;
    let (ready, entry) =
        (READY.lock().unwrap(), [bytes.as_ptr().expose_provenance() as u64, bytes.len() as u64]);
    // A `struct ibv_send_wr`, unsignalled, so that the endpoint never hears of it.
    let mut request = [0; 16];
    request[2..7].copy_from_slice(&[
        entry.as_ptr().expose_provenance() as u64,
        WRITE_WITH_IMMEDIATE << 32 | 1,
        INLINE,
        to.address,
        to.key.into(),
    ]);
    // SAFETY: the lock keeps the pair alive. It begins with its context, and the bytes are copied during the call.
    let status = unsafe {
        let pair = std::ptr::with_exposed_provenance::<usize>(ready[nth]);
        pair.cast::<*const Post>().read().add(POST_SEND).read()(pair, &raw const request, &mut 0)
    };
    assert_eq!(status, 0);
}
