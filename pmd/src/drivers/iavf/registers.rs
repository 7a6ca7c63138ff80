//! A virtual function's registers (`iavf_register.h`).

/// Each of these is followed by the same for further queues or vectors, from vector 1 on.
pub(super) const TX_TAILS: usize = 0x0000;
pub(super) const RX_TAILS: usize = 0x2000;
pub(super) const VECTOR_CONTROLS: usize = 0x3800;

/// The registers of one ring of the admin queue.
pub(super) struct AdminRing {
    pub(super) address: [usize; 2],
    pub(super) len: usize,
    pub(super) head: usize,
    pub(super) tail: usize,
}

pub(super) const TO_PF: AdminRing =
    AdminRing { address: [0x7c00, 0x7800], len: 0x6800, head: 0x6400, tail: 0x8400 };
pub(super) const FROM_PF: AdminRing =
    AdminRing { address: [0x6c00, 0x6000], len: 0x8000, head: 0x7400, tail: 0x7000 };
/// In a ring's `len`. A reset clears it.
pub(super) const ADMIN_ENABLE: u32 = 1 << 31;

pub(super) const RESET_STATE: usize = 0x8800;
pub(super) const END: usize = RESET_STATE + 4;

/// Whether that register says that no reset is under way (`iavf_check_reset_complete`).
pub(super) fn is_out_of_reset(state: u32) -> bool {
    matches!(state & 3, 1 | 2)
}
