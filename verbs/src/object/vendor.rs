//! The functions of a vendor's library, found at run time so that no build or host needs them all.

use std::ffi::{CStr, c_void};

use crate::{Error, Result};

/// Finds the function `name`. It is looked up globally, so that a preloaded library comes first.
///
/// # Safety
/// `F` is the type of a pointer to that function.
pub(crate) unsafe fn function<F>(library: &CStr, name: &'static CStr) -> Result<F> {
    // SAFETY: both are C strings. A provider's initialiser only registers it, and it is never closed.
    let symbol = unsafe {
        libc::dlopen(library.as_ptr(), libc::RTLD_LAZY | libc::RTLD_GLOBAL);
        libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr())
    };
    if symbol.is_null() {
        return Err(Error::Call { step: name.to_str().unwrap_or_default(), errno: libc::ELIBACC });
    }
    const { assert!(size_of::<F>() == size_of::<*mut c_void>()) };
    // SAFETY: the caller vouches for the type.
    Ok(unsafe { std::mem::transmute_copy(&symbol) })
}
