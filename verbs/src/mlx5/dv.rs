//! The calls of `mlx5dv.h`: what a device has, where the rings of a verbs object are, and the device's clock.
#![expect(unsafe_code, reason = "calls libmlx5")]

use std::ffi::{CStr, c_int, c_void};
use std::sync::Arc;

use rdma_sys::{ibv_context, ibv_cq, ibv_cq_init_attr_ex};

use crate::object::completion::CompletionQueue;
use crate::object::raw::Zeroed;
use crate::object::vendor;
pub(super) use crate::object::vendor::{OF_COMPLETIONS, OF_PAIR, OF_WORK_QUEUE};
use crate::{Context, Error, ProtectionDomain, QueuePair, Result, WorkQueue};

pub(super) const LIBRARY: &CStr = vendor::MLX5;

/// A position that only `struct mlx5dv_obj` has.
pub(super) const OF_DOMAIN: usize = 6;
/// The word of a queue pair's doorbell record that counts sends. The first counts receives.
pub(super) const SEND_RECORD: usize = 1;

/// A ring of requests.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Ring {
    pub(super) start: *mut u8,
    pub(super) count: u32,
    pub(super) stride: u32,
}

/// `struct mlx5dv_qp`.
#[derive(Default)]
#[repr(C)]
pub(super) struct Qp {
    pub(super) record: *mut u32,
    pub(super) send: Ring,
    pub(super) receive: Ring,
    pub(super) doorbell: *mut u8,
    /// The distance to the second doorbell register, which alternates with the first.
    pub(super) doorbell_size: u32,
    pub(super) mask: u64,
    pub(super) optional: [u64; 4],
}

/// `struct mlx5dv_cq`.
#[derive(Default)]
#[repr(C)]
pub(super) struct Cq {
    pub(super) start: *mut u8,
    /// The count of entries consumed, and then the last request for an event.
    pub(super) record: *mut u32,
    pub(super) count: u32,
    pub(super) stride: u32,
    pub(super) uar: *mut u8,
    pub(super) number: u32,
    pub(super) mask: u64,
}

/// `struct mlx5dv_rwq`.
#[derive(Default)]
#[repr(C)]
pub(super) struct Rwq {
    pub(super) start: *mut u8,
    pub(super) record: *mut u32,
    pub(super) count: u32,
    pub(super) stride: u32,
    pub(super) mask: u64,
}

/// `struct mlx5dv_pd`.
#[derive(Default)]
#[repr(C)]
pub(super) struct Pd {
    pub(super) number: u32,
    pub(super) mask: u64,
}

/// The start of `struct mlx5dv_context`. The call writes a later field only if the mask asks for it.
#[derive(Default)]
#[repr(C)]
pub(super) struct Description {
    version: u8,
    pub(super) flags: u64,
    pub(super) mask: u64,
    pub(super) longest_session: u32,
    pub(super) mini_cqe_formats: u32,
}

/// Bits of its flags, its mask and its formats.
pub(super) const ENHANCED_MULTI_PACKET: u64 = 1 << 3;
pub(super) const WITH_COMPRESSION: u64 = 1;
pub(super) const HASH_FORMAT: u8 = 1;

/// `struct mlx5dv_cq_init_attr`.
#[repr(C)]
pub(super) struct CqAttributes {
    pub(super) mask: u64,
    pub(super) mini_cqe_format: u8,
    pub(super) flags: u32,
    pub(super) entry_size: u16,
}

/// The mask names the format and the size.
pub(super) const COMPRESSING: CqAttributes =
    CqAttributes { mask: 1 | 4, mini_cqe_format: HASH_FORMAT, flags: 0, entry_size: 64 };

/// What the kernel said of the device as it was opened.
pub(super) fn describe(context: &Context) -> Result<Description> {
    type Query = unsafe extern "C" fn(*mut ibv_context, *mut Description) -> c_int;
    let mut description = Description { mask: WITH_COMPRESSION, ..Description::default() };
    // SAFETY: this is its declaration, and the mask names no field beyond these.
    Error::check("mlx5dv_query_device", unsafe {
        vendor::function::<Query>(LIBRARY, c"mlx5dv_query_device")?(
            context.raw(),
            &raw mut description,
        )
    })?;
    Ok(description)
}

/// A completion queue of a receive queue that the device may compress, if it can.
pub(super) fn compressing_completions(
    context: &Arc<Context>,
    entries: usize,
) -> Result<Arc<CompletionQueue>> {
    type Create =
        unsafe extern "C" fn(*mut ibv_context, &ibv_cq_init_attr_ex, &CqAttributes) -> *mut ibv_cq;
    let device = describe(context)?;
    if device.longest_session == 0 || device.mini_cqe_formats & u32::from(HASH_FORMAT) == 0 {
        return CompletionQueue::new(context, entries, true);
    }
    // SAFETY: this is its declaration. The `ibv_cq_ex` that it returns begins with an `ibv_cq`.
    unsafe {
        let create = vendor::function::<Create>(LIBRARY, c"mlx5dv_create_cq")?;
        CompletionQueue::made_by(context, entries, true, |entries, channel| {
            let attributes =
                ibv_cq_init_attr_ex { cqe: entries.cast_unsigned(), channel, ..Zeroed::zeroed() };
            create(context.raw(), &attributes, &COMPRESSING)
        })
    }
}

/// Refuses any device but one that libmlx5 drives.
pub(super) fn require_mlx5(context: &Context) -> Result<()> {
    if context.capabilities()?.is_mlx5() {
        return Ok(());
    }
    Err(Error::Unsupported {
        what: "timestamps and DevX need a ConnectX-4 or later",
        instead: "on a ConnectX-3, use `net_verbs` without `timestamps`",
    })
}

/// # Safety
/// `object` is alive, and is of the kind that has this position in `struct mlx5dv_obj`. `T` describes that kind.
unsafe fn inspect<T: Default>(position: usize, object: *mut c_void) -> Result<T> {
    // SAFETY: the caller's promise.
    unsafe { vendor::init_obj(LIBRARY, c"mlx5dv_init_obj", position, object, T::default()) }
}

pub(super) fn of_pair(pair: &QueuePair) -> Result<Qp> {
    // SAFETY: the kind, its position and its description agree.
    unsafe { inspect(OF_PAIR, pair.raw.get().cast()) }
}

/// From now on the provider leaves the queue's entries alone.
pub(super) fn of_completions(queue: &CompletionQueue) -> Result<Cq> {
    // SAFETY: the kind, its position and its description agree.
    unsafe { inspect(OF_COMPLETIONS, queue.raw.get().cast()) }
}

pub(super) fn of_work_queue(queue: &WorkQueue) -> Result<Rwq> {
    // SAFETY: the kind, its position and its description agree.
    unsafe { inspect(OF_WORK_QUEUE, queue.raw.get().cast()) }
}

pub(super) fn of_domain(domain: &ProtectionDomain) -> Result<Pd> {
    // SAFETY: the kind, its position and its description agree.
    unsafe { inspect(OF_DOMAIN, domain.raw.get().cast()) }
}

/// `struct mlx5dv_clock_info`: a recent reading of the device's counter, and its rate.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct ClockInfo {
    pub(super) nanos: u64,
    pub(super) cycles: u64,
    pub(super) fraction: u64,
    pub(super) multiplier: u32,
    pub(super) shift: u32,
    pub(super) mask: u64,
}

impl ClockInfo {
    /// The time, by the device's clock, of a stamp from shortly before or after this reading.
    #[inline]
    pub(super) fn nanos_at(&self, stamp: u64) -> u64 {
        let scaled = |cycles: u64| (cycles & self.mask).wrapping_mul(self.multiplier.into());
        let later = stamp.wrapping_sub(self.cycles);
        if later & self.mask > self.mask / 2 {
            self.nanos.wrapping_sub(
                scaled(later.wrapping_neg()).wrapping_sub(self.fraction).wrapping_shr(self.shift),
            )
        } else {
            self.nanos
                .wrapping_add(scaled(later).wrapping_add(self.fraction).wrapping_shr(self.shift))
        }
    }
}

type GetClock = unsafe extern "C" fn(*mut ibv_context, *mut ClockInfo) -> c_int;

/// The page in which the kernel publishes [`ClockInfo`].
pub(super) struct DeviceClock {
    get: GetClock,
    last: ClockInfo,
    context: Arc<Context>,
}

impl DeviceClock {
    pub(super) fn new(context: &Arc<Context>) -> Result<Self> {
        // SAFETY: this is its declaration.
        let get = unsafe { vendor::function::<GetClock>(LIBRARY, c"mlx5dv_get_clock_info")? };
        let mut clock = Self { get, last: ClockInfo::default(), context: Arc::clone(context) };
        clock.refresh().map(|()| clock)
    }

    fn refresh(&mut self) -> Result<()> {
        let mut now = ClockInfo::default();
        // SAFETY: the context is alive, and the call writes one `ClockInfo`.
        Error::check("mlx5dv_get_clock_info", unsafe {
            (self.get)(self.context.raw(), &raw mut now)
        })?;
        self.last = now;
        Ok(())
    }

    /// This makes no system call. While the kernel is writing the page, the last reading will do.
    pub(super) fn read(&mut self) -> ClockInfo {
        let _ = self.refresh();
        self.last
    }
}
