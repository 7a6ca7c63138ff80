//! Each limit can be reached, passing it is refused, and what comes before it costs no more than in proportion.

use pollmode::header::MacAddr;
use pollmode::limits::{
    MAX_BUFFERS, MAX_BURST, MAX_CAPTURED, MAX_DEPTH, MAX_FILE, MAX_FRAME, MAX_MACS, MAX_MESSAGES,
    MAX_PORTS, MAX_QUEUES, MAX_RULES,
};
use pollmode::{
    Config, ErrorKind, Hugepages, Plan, PortConfig, QueueId, Runtime, Stream, WorkerConfig,
};
use pollmode_testbed::allocations;
use pollmode_testbed::network::socket_name;

/// `ports` of one kind, in pairs that forward to each other on every queue.
fn pairs(device: impl Fn(usize) -> String, ports: usize, queues: u16) -> Config {
    let (mut config, mut port) = (Config::default(), PortConfig::default());
    (port.rx_queues, port.tx_queues, config.memory.hugepages) = (queues, queues, Hugepages::Never);
    for nth in 0..ports {
        config.add_port(device(nth).parse().unwrap(), port.clone());
    }
    let stream = |port, queue| {
        Stream::new(QueueId::new(port, queue), QueueId::new((port ^ 1).min(ports - 1), queue))
    };
    let streams = (0..ports).flat_map(|port| (0..queues).map(move |queue| stream(port, queue)));
    config.workers.push(WorkerConfig::new(streams));
    config.ports.iter_mut().for_each(|(_, port)| port.tx_depth = Some(16));
    config
}

/// Adds a second sender to each transmit queue.
fn sharing_queues(mut config: Config) -> Config {
    let more = config.workers[0].streams.iter().map(|stream| Stream::new(None, stream.tx));
    config.workers.push(WorkerConfig::new(more));
    config
}

fn null(nth: usize) -> String {
    format!("net_null{nth}")
}

#[test]
fn each_limit_can_be_reached_and_not_passed() {
    type Asking = fn(&mut Config, usize);
    let limits: [(usize, Asking); 6] = [
        (MAX_PORTS, |config, ports| *config = pairs(null, ports, 1)),
        (MAX_QUEUES.into(), |config, queues| config.ports[0].1.rx_queues = queues as u16),
        (MAX_DEPTH as usize, |config, depth| config.ports[0].1.tx_depth = Some(depth as u32)),
        (MAX_BURST, |config, burst| config.burst = burst),
        (MAX_BUFFERS as usize, |config, buffers| config.memory.buffers = Some(buffers as u32)),
        (MAX_MACS, |config, macs| {
            config.ports[0]
                .1
                .filter
                .macs
                .extend((0..macs).map(|last| MacAddr([2, 0, 0, 0, 0, last as u8])));
        }),
    ];
    for (limit, ask) in limits {
        let plan = |amount| {
            let mut config = pairs(null, 2, 1);
            ask(&mut config, amount);
            Plan::new(config)
        };
        plan(limit).unwrap();
        let refusal = plan(limit + 1).unwrap_err();
        assert!(
            refusal.kind() == ErrorKind::Config && refusal.to_string().contains(&limit.to_string()),
            "{refusal}"
        );
    }
}

#[test]
fn the_manual_states_each_limit() {
    let page = include_str!("../../../docs/limits.md").replace(',', "");
    macro_rules! stated {
        ($($limit:ident)*) => {$(
            let row = page.lines().find(|row| row.contains(stringify!($limit))).expect(stringify!($limit));
            assert!(row.contains(&format!("| {} ", $limit)), "{row}");
        )*};
    }
    stated!(MAX_BUFFERS MAX_BURST MAX_CAPTURED MAX_DEPTH MAX_FILE MAX_FRAME MAX_MACS MAX_MESSAGES MAX_PORTS MAX_QUEUES MAX_RULES);
}

/// Calls to the allocator stand in for time, which `ci/bench growth` measures.
#[test]
fn start_up_costs_grow_no_faster_than_ports_queues_and_rules() {
    let socket = socket_name();
    let with_own_pool =
        |nth| format!("net_memif{nth},socket={socket},id={nth},zero-copy=yes,rsize=4");
    let cost = |config: Config, rules: usize| {
        let before = allocations::on_this_thread();
        let runtime = Runtime::start(Plan::new(config).unwrap()).unwrap();
        let rule = |nth| {
            format!("ingress pattern eth / ipv4 / udp dst is {nth} / end actions drop / end")
                .parse()
                .unwrap()
        };
        runtime.ports()[0].set_rules((0..rules).map(rule)).unwrap();
        let buffers = runtime.pools().iter().map(|pool| u64::from(pool.config().buffers)).sum();
        [allocations::on_this_thread() - before, buffers]
    };
    let costs = |times: usize| {
        [
            cost(pairs(null, 8 * times, 1), 0),
            cost(pairs(with_own_pool, 6 * times, 1), 0),
            cost(sharing_queues(pairs(with_own_pool, 6 * times, 1)), 0),
            cost(pairs(null, 2, 8 * times as u16), 0),
            cost(pairs(null, 2, 1), 1000 * times),
        ]
    };
    let (usual, tenfold) = (costs(1), costs(10));
    let mut each = usual.as_flattened().iter().zip(tenfold.as_flattened());
    assert!(
        each.all(|(usual, tenfold)| *tenfold <= 10 * usual + usual / 10),
        "{usual:?} became {tenfold:?}"
    );
}
