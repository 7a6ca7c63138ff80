//! A device that learns its queues and RSS only once it is open, as a virtual function does.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use pollmode::driver::{
    Arg, Args, Capabilities, Device, Driver, Health, Host, Ledger, Needs, Queues, Receive, Setup,
    Status, Transmit,
};
use pollmode::header::MacAddr;
use pollmode::{
    Burst, Caches, Config, Hugepages, MacFilter, Mbuf, Plan, Port, PortConfig, Result, Rss,
    RssConfig, RssFields, Runtime, Steering,
};
use pollmode_testbed::eventually;
use pollmode_testbed::frames::{self, sequence};

const SOFTWARE: Steering = Steering::Software(RssFields::all());

/// The driver, its device and their queues. What is sent comes back on the first receive queue.
#[derive(Clone)]
struct Vf(Arc<Mutex<State>>);

struct State {
    granted: Capabilities,
    wants_restart: bool,
    /// The queues of the last start, and the key if the device was to follow RSS.
    started_with: (u16, u16, Option<[u8; 52]>),
    wire: VecDeque<Mbuf>,
}

impl Driver for Vf {
    fn name(&self) -> &'static str {
        "vf"
    }

    fn arguments(&self) -> &'static [Arg] {
        &[]
    }

    fn needs(&self, _: &Args, port: &PortConfig) -> Result<Needs> {
        let mut needs = Needs::queues(port.rx_queues, port.tx_queues);
        (needs.follows_rss, needs.negotiates) = (true, true);
        Ok(needs)
    }

    fn open(&self, _: &Args, _: &mut Host) -> Result<Box<dyn Device>> {
        Ok(Box::new(self.clone()))
    }
}

impl Device for Vf {
    fn status(&mut self) -> Status {
        Status::up(MacAddr([2; 6]))
    }

    fn capabilities(&mut self, _: &Needs) -> Result<Capabilities> {
        Ok(self.0.lock().unwrap().granted)
    }

    fn start(&mut self, Setup { port, needs, .. }: Setup<'_>) -> Result<Queues> {
        let rss = port.toeplitz().filter(|_| needs.follows_rss);
        self.0.lock().unwrap().started_with =
            (needs.rx_queues, needs.tx_queues, rss.map(|rss| rss.effective_long_key()));
        let rx =
            (0..needs.rx_queues).map(|nth| Box::new(Rx((nth == 0).then(|| self.clone()))) as _);
        let tx = (0..needs.tx_queues).map(|_| Box::new(self.clone()) as _);
        Ok(Queues::new(rx.collect(), tx.collect()))
    }

    fn service(&mut self) -> Result<Health> {
        let wants_restart = std::mem::take(&mut self.0.lock().unwrap().wants_restart);
        Ok(if wants_restart { Health::Restart } else { Health::Good })
    }
}

struct Rx(Option<Vf>);

impl Receive for Rx {
    fn receive(&mut self, burst: &mut Burst, _: &mut Caches, _: &Ledger) {
        let Some(vf) = &self.0 else { return };
        let wire = &mut vf.0.lock().unwrap().wire;
        wire.drain(..burst.room().min(wire.len())).for_each(|packet| burst.push(packet).unwrap());
    }
}

impl Transmit for Vf {
    fn transmit(&mut self, burst: &mut Burst, _: &mut Caches, ledger: &Ledger) {
        ledger.passed(burst.len(), burst.tally().bytes);
        self.0.lock().unwrap().wire.extend(burst.drain());
    }
}

/// A port with four queues each way, and the default key followed by twelve sevens.
fn start(granted: Capabilities, symmetric: bool) -> Result<(Vf, Runtime)> {
    let state =
        State { granted, wants_restart: false, started_with: (0, 0, None), wire: VecDeque::new() };
    let (vf, mut rss) = (Vf(Arc::new(Mutex::new(state))), RssConfig::new(RssFields::all()));
    (rss.key_tail, rss.symmetric) = (Some([7; 12]), symmetric);
    let (mut config, mut port) = (Config::default(), PortConfig::default());
    (port.rx_queues, port.tx_queues, port.rss) = (4, 4, Rss::Toeplitz(rss));
    config.memory.hugepages = Hugepages::Never;
    config.drivers.add(vf.clone());
    config.add_port("net_vf0".parse().unwrap(), port);
    Ok((vf, Runtime::start(Plan::new(config)?)?))
}

/// Sends on every queue without receiving, which fills the software rings. Each flow must reach its queue.
fn expect_software_rss(runtime: &Runtime, port: &Port) {
    let (mut caches, pool, sent) = (runtime.caches(), port.pool(), sequence(3000, 60));
    for (queue, frames) in (0..).zip(sent.chunks(750)) {
        let mut tx = port.tx_queue(queue).unwrap();
        for frame in frames {
            let mut burst = Burst::new(1);
            burst.push(caches.of(&pool).alloc_copy(frame).unwrap()).unwrap();
            assert_eq!(tx.send(&mut burst, &mut caches), 1);
        }
    }
    let (mut rx, mut arrived) = ([0, 1, 2, 3].map(|queue| port.rx_queue(queue).unwrap()), 0);
    eventually("all arrive", || {
        for (queue, rx) in rx.iter_mut().enumerate() {
            let mut burst = Burst::new(512);
            arrived += rx.receive(&mut burst, &mut caches);
            assert!(burst.iter().all(|packet| frames::queue_of(packet.data(), 4) == queue));
        }
        arrived == sent.len()
    });
}

#[test]
fn software_makes_up_for_the_queues_or_the_rss_that_were_not_granted() {
    for (granted, (rx, tx)) in
        [(Capabilities::new(2, 1, true), (2, 1)), (Capabilities::new(16, 16, false), (1, 4))]
    {
        let (vf, runtime) = start(granted, false).unwrap();
        let port = runtime.ports()[0].clone();
        assert_eq!(vf.0.lock().unwrap().started_with, (rx, tx, None));
        expect_software_rss(&runtime, &port);

        // A change under traffic keeps what was negotiated.
        let mut config = port.info().config;
        (config.filter, config.strip_vlan) = (MacFilter::promiscuous(), true);
        port.configure(config).unwrap();
        assert_eq!((port.info().steering, port.info().device_tx_queues), (SOFTWARE, tx));
        expect_software_rss(&runtime, &port);
    }
}

#[test]
fn each_restart_negotiates_again() {
    let (vf, runtime) = start(Capabilities::new(16, 16, true), false).unwrap();
    let port = runtime.ports()[0].clone();
    let (rx, tx, key) = vf.0.lock().unwrap().started_with;
    assert_eq!((rx, tx, port.info().steering), (4, 4, Steering::Device));
    assert_eq!(key.unwrap()[38..], [1, 0xfa, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7]);
    for (queues, steering) in [(2, SOFTWARE), (4, Steering::Device)] {
        let mut state = vf.0.lock().unwrap();
        (state.granted, state.wants_restart) = (Capabilities::new(queues, queues, true), true);
        drop(state);
        eventually("it has restarted", || port.info().device_tx_queues == queues);
        assert_eq!(port.info().steering, steering);
    }
}

#[test]
fn a_symmetric_hash_does_not_depend_on_what_is_granted() {
    let (_, runtime) = start(Capabilities::UNLIMITED, true).unwrap();
    assert_eq!(runtime.ports()[0].info().steering, SOFTWARE);
}

#[test]
fn a_device_with_no_queue_does_not_start() {
    let error = start(Capabilities::new(4, 0, true), false).err().unwrap().to_string();
    assert!(error.contains("net_vf0") && error.contains("granted no queue"), "{error}");
}
