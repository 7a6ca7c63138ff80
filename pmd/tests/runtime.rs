//! Plans, pools, workers and statistics.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use pollmode::driver::{
    Arg, Args, Backing, Device, DeviceCounters, Driver, Host, Ledger, Needs, Queues, Setup, Status,
    Transmit,
};
use pollmode::{
    Burst, Caches, Clock, Config, Context, Counts, DrainWatch, DropReason, Forward, Hugepages,
    Idle, Mbuf, Pages, Plan, Pool, PoolConfig, PortConfig, QueueId, Result, Rss, RssConfig,
    RssFields, Runtime, Stream, WorkerConfig,
};
use pollmode_testbed::frames::sequence;
use pollmode_testbed::{TIMEOUT, allocations, capture, eventually, host, network, require};

/// Each device with `queues` queues, and one worker that forwards each queue of port 0 to the last port.
fn config(devices: &[&str], queues: u16) -> Config {
    let (mut config, mut port) = (Config::default(), PortConfig::default());
    (port.rx_queues, port.tx_queues) = (queues, queues);
    for device in devices {
        config.add_port(device.parse().unwrap(), port.clone());
    }
    let stream =
        |queue| Stream::new(QueueId::new(0, queue), QueueId::new(devices.len() - 1, queue));
    config.workers.push(WorkerConfig::new((0..queues).map(stream)));
    config.memory.hugepages = Hugepages::Never;
    config
}

fn start(config: Config) -> Runtime {
    Runtime::start(Plan::new(config).unwrap()).unwrap()
}

fn untouched(_: &Stream) -> impl Forward + use<> {
    |_: &mut Burst, _: &mut Context| ()
}

fn wait_for_packets(runtime: &Runtime, packets: u64) {
    eventually("packets flow", || runtime.ports()[0].stats().rx.packets >= packets);
}

#[test]
fn runtimes_run_side_by_side_and_give_every_buffer_back() {
    for _ in 0..3 {
        let runtimes =
            [0, 1].map(|_| start(config(&["net_null0", "net_ring0,nodeaction=same:0:CREATE"], 2)));
        let workers = runtimes.each_ref().map(|runtime| runtime.launch(untouched).unwrap());
        runtimes.iter().for_each(|runtime| wait_for_packets(runtime, 10_000));
        let pools = runtimes.each_ref().map(|runtime| runtime.ports()[0].pool());
        drop((runtimes, workers));
        assert!(
            pools.iter().all(|pool| pool.available() == pool.config().buffers as usize),
            "{pools:?}"
        );
    }
}

#[test]
fn workers_are_pinned_and_the_caller_is_not() {
    let (allowed, (seen, cpus)) = (pollmode::allowed_cpus(), std::sync::mpsc::sync_channel(1));
    let runtime = start(config(&["net_null0"], 1));
    let report_cpus = |_: &Stream| {
        let seen = seen.clone();
        move |_: &mut Burst, _: &mut Context| drop(seen.try_send(pollmode::allowed_cpus()))
    };
    let _workers = runtime.launch(report_cpus).unwrap();
    let planned = &runtime.plan().config().workers[0].cpus;
    assert_eq!(
        (&cpus.recv().unwrap(), planned.len(), pollmode::allowed_cpus()),
        (planned, 1, allowed)
    );
}

#[test]
fn totals_cover_all_of_many_queues_and_the_ledger_balances() {
    // Nothing reads the ring, so it fills; and its 16 queues are shared by 40.
    let runtime = start(config(&["net_null0,size=3000", "net_ring0"], 40));
    let workers =
        runtime.launch(|_| |burst: &mut Burst, _: &mut Context| drop(burst.pop_front())).unwrap();
    eventually("every queue overflows", || {
        runtime.ports()[1].stats().tx_queues.iter().all(|queue| queue.total_dropped() > 0)
    });
    let streams = workers.stop().unwrap().remove(0).streams;
    let ports = runtime.ports().to_vec();
    runtime.close().unwrap();

    let (input, output) = (ports[0].stats(), ports[1].stats());
    assert_eq!(
        (input.rx, output.tx),
        (input.rx_queues.iter().copied().sum(), output.tx_queues.iter().copied().sum())
    );
    assert_eq!(
        (input.rx.bytes, output.tx.bytes),
        (3000 * input.rx.packets, 3000 * output.tx.packets)
    );
    for (stream, queue) in streams.iter().zip(&input.rx_queues) {
        assert!(stream.consumed > 0 && stream.received == queue.packets);
        assert_eq!(
            stream.received + stream.generated,
            stream.sent + stream.dropped + stream.consumed
        );
    }
    let consumed: u64 = streams.iter().map(|stream| stream.consumed).sum();
    assert_eq!(input.rx.packets, consumed + output.tx.packets + output.tx.total_dropped());
    assert_eq!(
        output.tx.packets,
        output.rx.dropped(DropReason::Stopped),
        "what stayed in the rings"
    );
}

#[test]
fn clearing_and_restarting_under_traffic_never_wraps_a_count() {
    let runtime = start(config(&["net_null0"], 2));
    let (workers, port) = (runtime.launch(untouched).unwrap(), &runtime.ports()[0]);
    let mut before_clearing = 0;
    for _ in 0..50 {
        wait_for_packets(&runtime, 1);
        port.stop();
        before_clearing += port.stats().rx.packets;
        port.clear_stats();
        assert_eq!(port.stats().rx, Counts::default());
        port.start().unwrap();
    }
    let received: u64 =
        workers.reports().unwrap()[0].streams.iter().map(|stream| stream.received).sum();
    assert!(before_clearing <= received);
    for _ in 0..1000 {
        port.clear_stats();
        assert!(port.stats().tx.packets < 1 << 40);
    }
}

#[test]
fn the_poll_loop_never_allocates() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("in.pcap");
    // Longer than the reader's window, so that a streamed one is read again on each lap.
    capture::write(&file, &[sequence(3000, 200), sequence(10, 5000)].concat());
    let replay = format!("net_pcap0,rx_pcap={},infinite_rx=1", file.display());
    let (streamed, output) = (format!("{replay},preload_mib=0"), "net_pcap1,tx_pcap=/dev/null");
    let rotating =
        format!("net_pcap1,tx_pcap={}/out,rotate_size=1MB,max_files=2", folder.path().display());
    for devices in [
        ["net_null0,copy=1", "net_null1,copy=1"],
        [&replay, output],
        [&streamed, output],
        [&replay, &rotating],
    ] {
        let mut config = config(&devices, 3);
        (config.record_bursts, config.record_cycles, config.idle) = (true, true, Idle::Sleep);
        let input = &mut config.ports[0].1;
        (input.rss, input.verify_checksums, input.strip_vlan) =
            (Rss::Toeplitz(RssConfig::new(RssFields::all())), true, true);
        let (runtime, calls) = (start(config), Arc::new([AtomicU64::new(0), AtomicU64::new(0)]));
        let watch = |_: &Stream| {
            let calls = Arc::clone(&calls);
            move |burst: &mut Burst, _: &mut Context| {
                let _ = calls[0].compare_exchange(
                    0,
                    allocations::on_this_thread() + 1,
                    Ordering::Relaxed,
                    Ordering::Relaxed,
                );
                calls[1].store(allocations::on_this_thread() + 1, Ordering::Relaxed);
                burst[0].set_segment_size(100);
            }
        };
        let workers = runtime.launch(watch).unwrap();
        wait_for_packets(&runtime, 50_000);
        let [first, last] = [0, 1].map(|index| calls[index].load(Ordering::Relaxed));
        assert_eq!(first, last, "{devices:?}");
        assert!(!workers.stop().unwrap()[0].streams[0].rx_bursts.is_empty());
    }
}

#[test]
fn a_panic_stops_every_worker_and_comes_back_as_an_error() {
    let mut config = config(&["net_null0"], 2);
    let second = config.workers[0].streams.split_off(1);
    config.workers.push(WorkerConfig::new(second));
    let runtime = start(config);
    let second_panics = |stream: &Stream| {
        let queue = stream.rx.unwrap().queue;
        move |_: &mut Burst, _: &mut Context| assert!(queue == 0, "on purpose")
    };
    let workers = runtime.launch(second_panics).unwrap();
    eventually("the failure shows", || workers.have_failed());
    assert_eq!(workers.stop().unwrap_err().to_string(), "worker 1: panicked: on purpose");
    let stats = runtime.ports()[0].stats();
    assert_eq!(
        (stats.rx.packets, stats.tx.dropped(DropReason::Stopped)),
        (stats.tx.packets + 32, 32)
    );
    runtime.launch(untouched).unwrap().stop().unwrap();
}

#[test]
fn an_idle_worker_sleeps_and_wakes_for_traffic_and_for_commands() {
    require!(network::isolate());
    network::veth("a", "b");
    let mut config = config(&["net_af_packet0,iface=b", "net_af_packet1,iface=a", "net_null0"], 2);
    (config.idle, config.record_bursts) = (Idle::Sleep, true);
    let runtime = start(config);
    let workers = runtime.launch(untouched).unwrap();
    let polls = || {
        workers.reports().unwrap()[0].streams[0]
            .rx_bursts
            .iter()
            .map(|(_, count)| count)
            .sum::<u64>()
    };
    let (mut tx, mut caches) = (runtime.ports()[1].tx_queue(0).unwrap(), runtime.caches());
    for (sent, frame) in (1..).zip(sequence(8, 60)) {
        eventually("the worker sleeps", || {
            let before = polls();
            std::thread::sleep(Duration::from_millis(20));
            // Asking wakes it for a round or two, unless it has been spinning all along.
            before > 1000 * sent && polls() - before <= 3
        });
        if sent == 4 {
            runtime.ports()[0].stop();
            runtime.ports()[0].start().unwrap();
        }
        let mut burst = Burst::new(1);
        burst.push(caches.of(&runtime.ports()[1].pool()).alloc_copy(&frame).unwrap()).unwrap();
        assert_eq!(tx.send(&mut burst, &mut caches), 1);
        eventually("it is forwarded", || runtime.ports()[2].stats().tx.packets == sent);
    }
}

#[test]
fn a_file_gets_through_the_smallest_pool_and_is_stamped_by_the_clock() {
    let folder = tempfile::tempdir().unwrap();
    let [input, output] = ["in.pcap", "out.pcap"].map(|name| folder.path().join(name));
    let frames = [sequence(300, 9000), vec![vec![7; 262_144]], sequence(3000, 60)].concat();
    capture::write(&input, &frames);
    let mut config = config(
        &[&format!(
            "net_pcap0,rx_pcap={},tx_pcap={},keep_time=0",
            input.display(),
            output.display()
        )],
        1,
    );
    (config.clock, config.memory.buffers) = (Clock::manual(Duration::new(5, 6)), Some(100));

    let refusal = Plan::new(config.clone()).unwrap_err().to_string();
    assert!(
        refusal.contains("256 in caches + 32 in bursts + 129 for receiving = 417"),
        "{refusal}"
    );
    config.memory.buffers = Some(417);
    let runtime = start(config);
    let (mut watch, workers) =
        (DrainWatch::new(&runtime, TIMEOUT).unwrap(), runtime.launch(untouched).unwrap());
    eventually("the file is forwarded", || watch.is_drained(&workers).unwrap());
    let written = capture::decode(&std::fs::read(output).unwrap());
    assert!(written.into_iter().eq(frames.into_iter().map(|frame| (Duration::new(5, 6), frame))));
}

#[test]
fn the_null_port_counts_an_empty_pool_and_recovers() {
    let runtime = start(config(&["net_null0"], 1));
    let (port, mut caches, mut burst) = (&runtime.ports()[0], runtime.caches(), Burst::new(512));
    let mut rx = port.rx_queue(0).unwrap();
    assert!(port.rx_queue(0).is_err() && port.rx_queue(1).is_err());
    let hoard: Vec<_> = std::iter::from_fn(|| caches.of(&port.pool()).alloc(0)).collect();
    assert_eq!((rx.receive(&mut burst, &mut caches), port.stats().rx.alloc_failures), (0, 1));
    drop(hoard);
    assert_eq!(rx.receive(&mut burst, &mut caches), 512);
    assert!(burst.iter().all(|packet| packet.data() == [0; 64]));
}

#[test]
fn the_null_port_delivers_nothing_that_was_sent_before() {
    let runtime = start(config(&["net_null0", "net_null1,size=3000"], 1));
    let (ports, mut caches, mut burst) = (runtime.ports(), runtime.caches(), Burst::new(32));
    for (port, len) in ports.iter().zip([64, 3000]) {
        while burst.push(caches.of(&ports[0].pool()).alloc_copy(&[0xee; 2000]).unwrap()).is_ok() {}
        ports[0].tx_queue(0).unwrap().send(&mut burst, &mut caches);
        assert_eq!(port.rx_queue(0).unwrap().receive(&mut burst, &mut caches), 32);
        assert!(burst.drain().all(|packet| packet.to_vec() == vec![0; len]));
    }
}

#[test]
fn the_null_port_delivers_nothing_that_another_port_received() {
    let folder = tempfile::tempdir().unwrap();
    let input = folder.path().join("in.pcap");
    capture::write(&input, &sequence(32, 64));
    let runtime =
        start(config(&["net_null0", &format!("net_pcap1,rx_pcap={}", input.display())], 1));
    let (mut caches, mut burst) = (runtime.caches(), Burst::new(32));
    let [mut null, mut file] = [0, 1].map(|port| runtime.ports()[port].rx_queue(0).unwrap());
    eventually("the file is read", || file.receive(&mut burst, &mut caches) > 0);
    // The second round would have what the first was overwritten with.
    for _ in 0..2 {
        caches.free(&mut burst);
        assert_eq!(null.receive(&mut burst, &mut caches), 32);
        assert!(burst.iter().all(|packet| packet.data() == [0; 64]));
        burst.edit_headers(|frame| frame.fill(0xee));
    }
}

#[test]
fn software_hashes_for_just_those_symmetric_ports_that_share_traffic_with_one_that_needs_it() {
    let mut config = config(&["net_ring0", "net_null1", "net_null2"], 2);
    let mut rss = RssConfig::new(RssFields::all());
    rss.symmetric = true;
    config.ports.iter_mut().for_each(|(_, port)| port.rss = Rss::Toeplitz(rss.clone()));
    let runtime = start(config);
    let in_software =
        runtime.ports().iter().map(|port| port.info().steering != pollmode::Steering::Device);
    assert_eq!(in_software.collect::<Vec<_>>(), [true, false, true]);
}

#[test]
fn pools_use_hugepages_where_there_are_some() {
    require!(host::hugepages());
    for backing in [Backing::Private, Backing::Shared] {
        let mut config = PoolConfig::new(1000);
        (config.placement.hugepages, config.placement.backing) = (Hugepages::Require, backing);
        let pool = Pool::new(config).unwrap();
        let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
        let (_, entry) = maps.split_once(&format!("\n{:x}-", pool.region().base().addr())).unwrap();
        let page = entry
            .lines()
            .find_map(|line| line.strip_prefix("KernelPageSize:"))
            .unwrap()
            .trim()
            .strip_suffix(" kB")
            .unwrap();
        assert_eq!(pool.region().pages(), Pages::Huge(page.parse::<usize>().unwrap() << 10));
    }
}

#[test]
fn a_wrong_plan_is_refused_with_its_cause() {
    let refusal = |change: fn(&mut Config)| {
        let mut config = config(&["net_null0"], 1);
        change(&mut config);
        Plan::new(config).unwrap_err().to_string()
    };
    for (text, expected) in [
        (
            refusal(|config| config.workers.push(config.workers[0].clone())),
            "two streams use receive queue 0 of port 0",
        ),
        (
            refusal(|config| config.workers[0].streams[0].tx = Some(QueueId::new(0, 1))),
            "transmit queue 1 of port 0, which does not exist",
        ),
        (
            refusal(|config| config.workers[0].streams.push(Stream::default())),
            "a stream has no queue",
        ),
        (refusal(|config| config.workers[0].cpus.push(100_000)), "CPU 100000 is not one"),
        (
            refusal(|config| config.ports.push(config.ports[0].clone())),
            "two devices are named `net_null0`",
        ),
        (refusal(|config| config.ports[0].1.rx_queues = 60_000), "1 to 512"),
        (refusal(|config| config.burst = 0), "1 to 512"),
    ] {
        assert!(text.contains(expected), "{text}");
    }
}

/// A device that keeps sent buffers until it is reaped, and cannot say what it missed.
struct LazyReaper;

struct LazyReapQueue(Vec<Mbuf>);

impl Driver for LazyReaper {
    fn name(&self) -> &'static str {
        "hoarder"
    }

    fn arguments(&self) -> &'static [Arg] {
        &[]
    }

    fn needs(&self, _: &Args, _: &PortConfig) -> Result<Needs> {
        Ok(Needs::queues(0, 1))
    }

    fn open(&self, _: &Args, _: &mut Host) -> Result<Box<dyn Device>> {
        Ok(Box::new(Self))
    }
}

impl Device for LazyReaper {
    fn status(&mut self) -> Status {
        Status::up(pollmode::header::MacAddr([2; 6]))
    }

    fn start(&mut self, _: Setup<'_>) -> Result<Queues> {
        Ok(Queues::new(Vec::new(), vec![Box::new(LazyReapQueue(Vec::new()))]))
    }

    fn counters(&mut self) -> DeviceCounters {
        DeviceCounters::new(None)
    }
}

impl Transmit for LazyReapQueue {
    fn transmit(&mut self, burst: &mut Burst, _: &mut Caches, _: &Ledger) {
        self.0.extend(std::iter::from_fn(|| burst.pop_front()));
    }

    fn reap(&mut self, _: &mut Caches, ledger: &Ledger) -> bool {
        self.0.drain(..).for_each(|packet| ledger.passed(1, packet.len()));
        false
    }
}

#[test]
fn an_idle_worker_reaps_so_that_buffers_cannot_all_wait_in_a_transmit_ring() {
    let mut config = config(&["net_null0", "net_hoarder0"], 1);
    config.drivers.add(LazyReaper);
    let runtime = start(config);
    let _workers = runtime.launch(untouched).unwrap();
    wait_for_packets(&runtime, 20 * u64::from(runtime.ports()[0].pool().config().buffers));
    assert!(runtime.ports()[0].stats().rx.alloc_failures > 0);
    assert_eq!(
        runtime.ports().iter().map(|port| port.stats().missed_is_unknown).collect::<Vec<_>>(),
        [false, true]
    );
}
