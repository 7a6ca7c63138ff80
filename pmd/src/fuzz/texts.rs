//! What users write: devices, rules and files.

use pollmode_rss::flow::{Hits, Matcher, Prepared};

use crate::driver::{Backing, Drivers};
use crate::flow::{Rule, parse_pattern};
use crate::{Burst, Caches, Config, DeviceSpec, ErrorKind, Plan, PortConfig};

#[test]
fn fuzz_devices() {
    let mut examples = [
        "net_pcap0,rx_pcap=in.pcap,tx_pcap=out.pcap,infinite_rx=1",
        "net_ring0,nodeaction=r:0:CREATE,nodeaction=s:0:ATTACH",
        "net_af_packet0,iface=a,qpairs=2,blocksz=4096,framesz=2048,framecnt=512",
        "net_af_xdp0,iface=a,start_queue=1,queue_count=2",
        "net_memif0,role=server,mac=02:00:00:00:00:01,secret=s,rsize=4,bsize=64",
        "net_virtio_user0,path=/tmp/v,queues=2,queue_size=256,packed_vq=1",
        "net_vhost0,iface=/tmp/v,queues=2,client=1",
        "net_rdma_link0,dev=rxe0,transport=ud,listen=[::1]:7471,gid_index=1,secret=s",
        "net_verbs0,dev=mlx5_0,port=1,datapath=direct",
        "net_bonding0,mode=4,member=net_null0,slave=net_pcap0(rx_pcap=a,tx_pcap=b),primary=net_null0",
        "0000:03:00.0",
    ]
    .map(String::from)
    .to_vec();
    for driver in Drivers::default().iter() {
        let argument = |arg: &crate::driver::Arg| {
            format!("net_{}0,{}={}", driver.name(), arg.name, arg.default.unwrap_or("1"))
        };
        examples.extend(driver.arguments().iter().map(argument));
    }
    pollmode_fuzz::text(10_000, examples, |text| {
        let (mut config, mut port) = (Config::default(), PortConfig::default());
        port.rx_queues = [1, 3, 512][text.len() % 3];
        port.mtu = [None, Some(u16::MAX)][text.len() % 2];
        let planned = text.parse::<DeviceSpec>().and_then(|device| {
            config.add_port(device, port);
            Plan::new(config)
        });
        if let Err(error) = planned {
            // Whether a card is there depends on the host.
            assert!(
                error.kind() == ErrorKind::Config || error.to_string().contains("no PCI device"),
                "{error}"
            );
        }
    });
}

#[test]
fn fuzz_rules() {
    let examples = [
        "ingress pattern eth / ipv4 / udp dst is 53 / end actions count / drop / end",
        "group 1 priority 2 ingress pattern eth dst is 02:00:00:00:00:01 type is 0x800 / end actions mark id 3 / passthru / end",
        "ingress pattern eth / vlan vid is 5 pcp is 1 / ipv6 src spec 2001:db8:: src prefix 32 / tcp flags spec 2 flags mask 0x12 / end actions queue index 1 / end",
        "ingress pattern void / ipv4 tos spec 0x10 src spec 10.1.0.0 src last 10.2.0.9 / udp dst spec 5 dst last 9 / end actions rss types ipv4 udp end queues 1 0 end / end",
        "ingress pattern eth / ipv4 proto is 1 ttl is 3 / icmp type is 8 code is 0 / end actions flag / jump group 2 / end",
        "egress pattern ipv6 / udp / vxlan vni is 7 / eth / ipv4 / sctp tag is 9 / end actions vxlan_decap / of_push_vlan ethertype 0x88a8 / age timeout 9 / end",
        "ingress pattern eth / end actions raw_decap size 14 / raw_encap eth / ipv4 ttl is 3 / gre / gre_key value is 1 / mpls label is 2 / end_set / vxlan_encap vni 1 ip-src ::1 ip-dst ::2 / end",
        "ingress pattern udp / end actions modify_field op set dst_type ipv4_src src_type value src_value 0a000001 width 32 / rss level 2 func simple_xor queues end / end",
    ];
    let (pool, mut caches) = (super::pool(64, 128, Backing::Private), Caches::default());
    pollmode_fuzz::text(10_000, examples, |text| {
        let _ = parse_pattern(text.split_once("pattern").map_or(text, |(_, pattern)| pattern));
        let rule = match text.parse::<Rule>() {
            Ok(rule) => rule,
            Err(error) => return assert!(text.get(error.span.clone()).is_some(), "{error}"),
        };
        let (Ok(prepared), mut matcher) = (Prepared::new(&rule, 0, 4), Matcher::default()) else {
            return;
        };
        matcher.check_room(&prepared).unwrap();
        matcher.insert(0, &prepared);
        let (mut burst, frame) = (Burst::new(1), pollmode_testbed::frames::numbered(1, 60));
        burst.push(caches.of(&pool).alloc_copy(&frame).unwrap()).unwrap();
        let mut verdicts = Vec::new();
        matcher.classify(&mut burst, 0, false, &mut [Hits::default()], &mut verdicts);
        matcher.spread(&mut burst, 0, &[0], &mut verdicts);
        matcher.remove(0, &prepared);
    });
}

#[cfg(feature = "config")]
#[test]
fn fuzz_configuration() {
    let shipped = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../configs")).unwrap();
    let mut paths: Vec<_> = shipped.map(|entry| entry.unwrap().path()).collect();
    paths.retain(|path| path.extension().is_some_and(|kind| kind == "toml"));
    paths.sort();
    let is_setting = |line: &&str| !line.starts_with('#');
    let settings = |text: &str| {
        text.split_inclusive('\n').filter(is_setting).collect::<String>().replace("${", "${UNSET:-")
    };
    let mut examples: Vec<_> =
        paths.iter().map(|path| settings(&std::fs::read_to_string(path).unwrap())).collect();
    let manual = include_str!("../../../docs/config.md").split("```toml\n").skip(1);
    examples.extend(manual.filter_map(|block| Some(block.split_once("```")?.0.to_owned())));

    let (folder, loader) = (tempfile::tempdir().unwrap(), crate::deploy::Loader::default());
    let path = folder.path().join("fuzz.toml");
    pollmode_fuzz::bytes(3000, examples, |bytes| {
        std::fs::write(&path, bytes).unwrap();
        match loader.load(&path) {
            Ok(deployment) => drop(deployment.to_string()),
            Err(error) => assert_eq!(error.kind(), ErrorKind::Config, "{error}"),
        }
    });
}
