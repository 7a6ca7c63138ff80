//! Physical addresses, for a device with no IOMMU in front of it.

use std::fs::File;
use std::os::unix::fs::FileExt;

use pollmode_mbuf::{Pages, Region};

use crate::error::Attempt;
use crate::transport::shared::BusAddresses;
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
    let (map, small) = (
        File::open("/proc/self/pagemap").or_cannot("open the page map")?,
        rustix::param::page_size(),
    );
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
    Ok(BusAddresses::of_pages(
        (0..region.size()).step_by(huge).map(find).collect::<Result<_>>()?,
        huge,
    ))
}
