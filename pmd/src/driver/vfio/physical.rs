//! Physical addresses, for a device with no IOMMU in front of it.

use std::fs::File;
use std::os::unix::fs::FileExt;

use pollmode_mbuf::{Pages, Region};

use crate::base::error::OrCannot;
use crate::driver::shared::BusAddresses;
use crate::{Error, Result};

const FRAME_NUMBER: u64 = (1 << 55) - 1;

/// Only hugepages are never swapped out or compacted away.
pub(super) fn addresses(region: &Region) -> Result<BusAddresses> {
    let Pages::Huge(huge) = region.pages() else {
        let ordinary = Error::runtime("without an IOMMU, the buffers must be on hugepages");
        return Err(ordinary.with_remedy(
            "reserve some with `sysctl vm.nr_hugepages=N`, and do not turn them off",
        ));
    };
    let map = File::open("/proc/self/pagemap").or_cannot("open the page map")?;
    let small = rustix::param::page_size();
    let find = |offset: usize| {
        let mut entry = [0; 8];
        let page = (region.base().addr().get() + offset) / small;
        map.read_exact_at(&mut entry, (page * size_of::<u64>()) as u64)
            .or_cannot("read the page map")?;
        match u64::from_ne_bytes(entry) & FRAME_NUMBER {
            0 => Err(Error::runtime("physical addresses are hidden")
                .with_remedy("grant CAP_SYS_ADMIN, or use an IOMMU")),
            frame => Ok(frame * small as u64),
        }
    };
    let pages = (0..region.size()).step_by(huge).map(find).collect::<Result<_>>()?;
    Ok(BusAddresses::of_pages(pages, huge))
}

#[cfg(test)]
mod tests {
    use pollmode_mbuf::{Hugepages, Placement};
    use pollmode_testbed::{host, require};

    use super::*;

    #[test]
    fn each_address_is_in_a_hugepage_of_its_own_as_the_kernel_sees_it() {
        const HEAD: u64 = 1 << 15;
        const HUGE: u64 = 1 << 17;
        let region = |len, hugepages| {
            Region::new(len, Placement::new(hugepages, pollmode_mbuf::Backing::Private)).unwrap()
        };
        assert!(addresses(&region(6 << 20, Hugepages::Never)).is_err());

        require!(host::root().and(host::hugepages()));
        let page = region(1, Hugepages::Require).size();
        let (region, all_flags) =
            (region(3 * page, Hugepages::Require), File::open("/proc/kpageflags").unwrap());
        let found = addresses(&region).unwrap();
        let flags = |offset| {
            let mut flags = [0; 8];
            all_flags
                .read_exact_at(&mut flags, found.of(offset) / rustix::param::page_size() as u64 * 8)
                .unwrap();
            u64::from_ne_bytes(flags) & (HEAD | HUGE)
        };
        for start in [0, page, 2 * page] {
            assert_eq!([flags(start), flags(start + page - 1)], [HEAD | HUGE, HUGE]);
        }
        assert!(found.of(0) != found.of(page) && found.of(page) != found.of(2 * page));
    }
}
