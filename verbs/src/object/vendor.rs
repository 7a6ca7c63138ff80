//! The functions of a vendor's library, found at run time so that no build or host needs them all.

use std::ffi::{CStr, c_int, c_void};

use crate::{Error, Result};

pub(crate) const MLX5: &CStr = c"libmlx5.so.1";

/// Positions in `struct mlx4dv_obj` and `struct mlx5dv_obj`, which are also bits of their masks.
pub(crate) const OF_PAIR: usize = 0;
pub(crate) const OF_COMPLETIONS: usize = 1;
pub(crate) const OF_WORK_QUEUE: usize = 3;

/// Loads `library`, for the sake of `step`, and returns its handle.
pub(crate) fn load(library: &CStr, step: &'static str) -> Result<*mut c_void> {
    // SAFETY: it is a C string. A provider's initialiser only registers it, and it is never closed.
    let handle = unsafe { libc::dlopen(library.as_ptr(), libc::RTLD_LAZY) };
    if handle.is_null() { Err(Error::Call { step, errno: libc::ELIBACC }) } else { Ok(handle) }
}

/// Finds the function `name`.
///
/// # Safety
/// `F` is the type of a pointer to that function.
pub(crate) unsafe fn function<F>(library: &CStr, name: &'static CStr) -> Result<F> {
    let step = name.to_str().unwrap_or_default();
    // SAFETY: the handle is open, and the name is a C string.
    let symbol = unsafe { libc::dlsym(load(library, step)?, name.as_ptr()) };
    if symbol.is_null() {
        return Err(Error::Call { step, errno: libc::ELIBACC });
    }
    const { assert!(size_of::<F>() == size_of::<*mut c_void>()) };
    // SAFETY: the caller vouches for the type.
    Ok(unsafe { std::mem::transmute_copy(&symbol) })
}

/// Has `mlx4dv_init_obj` or `mlx5dv_init_obj` fill in the `description` of `object`.
///
/// # Safety
/// `object` is alive, is that library's, and is of the kind that has this position. `T` describes that kind.
pub(crate) unsafe fn init_obj<T>(
    library: &CStr,
    name: &'static CStr,
    position: usize,
    object: *mut c_void,
    mut description: T,
) -> Result<T> {
    type Init = unsafe extern "C" fn(*mut [[*mut c_void; 2]; 7], u64) -> c_int;
    let mut pairs = [[std::ptr::null_mut(); 2]; 7];
    pairs[position] = [object, (&raw mut description).cast()];
    // SAFETY: this is its declaration. It looks only at the pair that the mask names.
    let status = unsafe { function::<Init>(library, name)?(&raw mut pairs, 1 << position) };
    Error::check(name.to_str().unwrap_or_default(), status).map(|()| description)
}
