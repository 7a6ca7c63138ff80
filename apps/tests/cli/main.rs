//! The commands, run as users run them.

mod against_dpdk;
mod azure;
mod bad_input;
mod bench;
mod bonding;
mod capture_dialects;
mod capture_recovery;
mod captures;
mod command_files;
#[cfg(feature = "verbs")]
mod connectx;
#[cfg(feature = "verbs")]
mod connectx_dpdk;
mod deploy;
mod destinations;
mod end_of_input;
mod exit_status;
mod extremes;
mod generator;
mod iavf_dpdk;
mod life_cycle;
mod modes;
mod networks;
mod ports;
mod probing;
mod process;
mod prompt;
mod prompt_against_dpdk;
mod prompt_input;
mod prompt_ports;
#[cfg(feature = "verbs")]
mod rdma_link;
mod replay;
mod selftest;
mod terminal;
mod tunnels;
mod witness;
