//! DPDK's flags that do nothing here. Each is either harmless and ignored, or refused by name.

use clap::error::ErrorKind;
use clap::{Arg, ArgAction, ArgMatches, Command};

/// Flags are written `long`, with `/s` for a short form, and then `=` if they take a value or `?` if
/// they may.
pub struct Legacy {
    ignored: &'static str,
    refused: &'static str,
}

const REMEDY: &str = "pollmode does not have this; leave it out";

pub const EAL: Legacy = Legacy {
    // These tune DPDK's memory, processes, plug-ins and bus scan. pollmode sizes its pools from the
    // configuration, shares nothing with other processes, and opens only the devices that are named.
    ignored: "file-prefix= in-memory no-shconf single-file-segments huge-dir= huge-unlink? \
              socket-mem= socket-limit= numa-mem= numa-limit= pagesz-mem= legacy-mem match-allocations \
              huge-worker-stack? base-virtaddr= memory-ranks/r= mbuf-pool-ops-name= driver-path/d= \
              no-telemetry telemetry no-hpet vmware-tsc-map no-auto-probing/A auto-probing vfio-intr= \
              create-uio-dev log-color? log-timestamp? force-max-simd-bitwidth=",
    refused: "service-coremask/s= service-corelist/S= syslog? trace= trace-dir= trace-bufsz= trace-mode= vfio-vf-token=",
};

pub const APP: Legacy = Legacy {
    // pollmode always chains long frames, and discards no waiting packets unless told to; the rest tune
    // a NIC's descriptor rings or DPDK's allocator.
    ignored: "no-flush-rx enable-scatter enable-drop-en enable-rx-timestamp no-iova-contig \
              rxpt= rxht= rxwt= rxfreet= txpt= txht= txwt= txfreet= txrst=",
    refused: "eth-peers-configfile= display-xstats= mp-anon mp-alloc= port-numa-config= ring-numa-config= socket-num= \
              max-lro-pkt-size= latencystats= bitrate-stats= disable-crc-strip enable-lro \
              hairpinq= hairpin-mode= hairpin-map= flowgen-clones= rxoffs= rxhdrs= multi-rx-mempool \
              rxq-share? eth-link-speed= hot-plug vxlan-gpe-port= geneve-parsed-port= \
              noisy-tx-sw-buffer-size= noisy-tx-sw-buffer-flushtime= noisy-lkup-memory= noisy-lkup-num-writes= \
              noisy-lkup-num-reads= noisy-lkup-num-reads-writes= noisy-forward-mode= rx-mq-mode= num-procs= proc-id=",
};

impl Legacy {
    pub fn add_to(&self, command: Command) -> Command {
        command.args(declare(self.ignored)).args(declare(self.refused))
    }

    /// Fails if a flag that is refused was given.
    pub fn check(&self, given: &ArgMatches) -> Result<(), clap::Error> {
        let is_given = |flag: &Arg| given.contains_id(flag.get_id().as_str());
        let Some(flag) = declare(self.refused).find(is_given) else { return Ok(()) };
        let short = flag.get_short().map(|short| format!(" (-{short})")).unwrap_or_default();
        let message = format!("--{}{short} is not supported: {REMEDY}\n", flag.get_id());
        Err(clap::Error::raw(ErrorKind::UnknownArgument, message))
    }
}

fn declare(flags: &'static str) -> impl Iterator<Item = Arg> {
    flags.split_whitespace().map(|flag| {
        let names = flag.trim_end_matches(['=', '?']);
        let (long, short) = names
            .split_once('/')
            .map_or((names, None), |(long, short)| (long, short.chars().next()));
        let arg = Arg::new(long)
            .long(long)
            .short(short)
            .hide(true)
            .value_name("VALUE")
            .action(ArgAction::Set);
        match flag.chars().last() {
            Some('=') => arg,
            Some('?') => arg.num_args(0..=1).require_equals(true).default_missing_value("on"),
            _ => arg.num_args(0).default_missing_value("on"),
        }
    })
}

#[test]
fn the_manual_lists_exactly_those_that_are_refused() {
    for flags in [EAL, APP] {
        let names: Vec<_> =
            declare(flags.refused).map(|flag| format!("`--{}`", flag.get_id())).collect();
        let manual = include_str!("../../../../docs/testpmd.md");
        assert!(manual.contains(&format!(" flags | {} |", names.join(", "))));
    }
}
