//! Which members send and which receive. Workers read this for each burst, and take a dead member out at once.

use std::sync::atomic::{AtomicU64, Ordering};

use crossbeam::utils::CachePadded;

/// A set of members: a bit for each position.
pub(super) type Members = u16;

/// The positions in `set`, from the lowest.
#[inline(always)]
pub(super) fn each(mut set: Members) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = (set != 0).then(|| set.trailing_zeros() as usize);
        set &= set.wrapping_sub(1);
        lowest
    })
}

/// The set of the positions at which `flags` are true.
pub(super) fn set_of(flags: impl IntoIterator<Item = bool>) -> Members {
    flags.into_iter().zip(0..).fold(0, |set, (is_in, nth)| set | Members::from(is_in) << nth)
}

/// The first member of `set`, alone.
pub(super) fn first_of(set: Members) -> Members {
    set & set.wrapping_neg()
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Roles {
    /// Those that could send.
    pub(super) ready: Members,
    /// Those that do.
    pub(super) distributing: Members,
    /// Those whose frames are delivered.
    pub(super) collecting: Members,
}

impl Roles {
    #[inline(always)]
    fn unpack(word: u64) -> Self {
        let field = |nth: u32| (word >> (nth * Members::BITS)) as Members;
        Self { ready: field(0), distributing: field(1), collecting: field(2) }
    }

    fn pack(self) -> u64 {
        let fields = [self.collecting, self.distributing, self.ready];
        fields.into_iter().fold(0, |word, field| word << Members::BITS | u64::from(field))
    }

    /// A backup takes over if `member` was the last to send. What `member` has received is still delivered.
    fn without(self, member: usize) -> Self {
        let (ready, left) = (self.ready & !(1 << member), self.distributing & !(1 << member));
        let distributing = if left == 0 { first_of(ready) } else { left };
        Self { ready, distributing, collecting: self.collecting | distributing }
    }
}

#[derive(Default)]
pub(super) struct SharedRoles(CachePadded<AtomicU64>);

impl SharedRoles {
    #[inline(always)]
    pub(super) fn get(&self) -> Roles {
        Roles::unpack(self.0.load(Ordering::Relaxed))
    }

    pub(super) fn set(&self, roles: Roles) {
        if roles != self.get() {
            self.0.store(roles.pack(), Ordering::Relaxed);
        }
    }

    /// Stops sending on `member`, until the control thread next sets the roles.
    #[cold]
    pub(super) fn take_out(&self, member: usize) {
        let change = |word| Some(Roles::unpack(word).without(member).pack());
        // The change never declines.
        let _ = self.0.fetch_update(Ordering::Relaxed, Ordering::Relaxed, change);
    }
}
