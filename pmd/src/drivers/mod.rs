//! The drivers that are built in, and their table. None imports another.

mod af_packet;
mod af_xdp;
mod bonding;
pub(crate) mod common;
mod iavf;
mod igb;
mod memif;
mod mlx5_loop;
mod null;
mod pcap;
mod rdma_link;
mod registry;
mod ring;
mod tap;
mod vdev_netvsc;
mod verbs;
mod vhost;
mod virtio_pci;
mod virtio_user;
mod vmxnet3;

use std::sync::Arc;

pub use pcap::{Recorder, RecorderLimits};
pub use registry::Drivers;

use crate::driver::Driver;

fn built_in() -> Vec<Arc<dyn Driver>> {
    vec![
        Arc::new(null::Null),
        Arc::new(ring::Ring),
        Arc::new(pcap::Pcap),
        Arc::new(af_packet::AfPacket),
        Arc::new(af_xdp::AfXdp),
        Arc::new(tap::Tap),
        Arc::new(memif::Memif),
        Arc::new(vhost::Vhost),
        Arc::new(virtio_user::VirtioUser),
        Arc::new(virtio_pci::VirtioPci),
        Arc::new(iavf::Iavf),
        Arc::new(igb::Igb),
        Arc::new(vmxnet3::Vmxnet3),
        Arc::new(verbs::Verbs),
        Arc::new(vdev_netvsc::VdevNetvsc {
            vf: Arc::new(verbs::Verbs),
            synthetic: Arc::new(af_packet::AfPacket),
        }),
        Arc::new(bonding::Bonding),
        Arc::new(rdma_link::RdmaLink),
        Arc::new(mlx5_loop::Mlx5Loop),
    ]
}
