use std::time::{Duration, Instant};

use super::pdu::{self, End, Message, State};
use super::{Port, select};
use crate::drivers::bonding::options::AggMode;
use crate::header::MacAddr;

const STEP: Duration = Duration::from_millis(50);

/// A bond's ports, and the times at which each sent an LACPDU.
struct System {
    mac: MacAddr,
    ports: Vec<Port>,
    sent: Vec<Vec<Instant>>,
    is_fast: bool,
    mode: AggMode,
    is_overrun: bool,
}

impl System {
    fn new(id: u8, count: u16, is_fast: bool) -> Self {
        Self {
            mac: MacAddr([2, 0, 0, 0, 0, id]),
            ports: (1..=count).map(Port::new).collect(),
            sent: vec![Vec::new(); count.into()],
            is_fast,
            mode: AggMode::Stable,
            is_overrun: false,
        }
    }

    fn step(&mut self, now: Instant) -> Vec<Option<Vec<u8>>> {
        for port in &mut self.ports {
            port.configure(self.mac, self.is_fast, now);
            port.set_enabled(true, now);
            port.run_timer(self.is_overrun, now);
        }
        select(&mut self.ports.iter_mut().map(|port| (None, port)).collect::<Vec<_>>(), self.mode);
        let transmit = |(port, sent): (&mut Port, &mut Vec<_>)| {
            port.transmit(self.mac, now).inspect(|_| sent.push(now))
        };
        self.ports.iter_mut().zip(&mut self.sent).map(transmit).collect()
    }

    fn distributing(&self) -> Vec<bool> {
        self.ports.iter().map(Port::is_distributing).collect()
    }
}

/// A system's number and its port's.
type Socket = (usize, usize);

fn run(systems: &mut [System], cables: &[[Socket; 2]], now: &mut Instant, seconds: u32) {
    for _ in 0..20 * seconds {
        *now += STEP;
        let frames: Vec<_> = systems.iter_mut().map(|system| system.step(*now)).collect();
        for [from, to] in cables.iter().flat_map(|&[one, other]| [[one, other], [other, one]]) {
            if let Some(frame) = &frames[from.0][from.1] {
                assert!(Message::is_in(frame) && frame.len() == 124);
                systems[to.0].ports[to.1].receive(&Message::parse(frame), MacAddr([0; 6]), *now);
            }
        }
    }
}

const BOTH: [[Socket; 2]; 2] = [[(0, 0), (1, 0)], [(0, 1), (1, 1)]];

#[test]
fn each_side_sends_at_the_rate_that_the_other_asks_for() {
    let (mut systems, mut now) =
        ([System::new(1, 2, true), System::new(2, 2, false)], Instant::now());
    run(&mut systems, &BOTH, &mut now, 2);
    assert!(systems.iter().all(|system| system.distributing() == [true, true]));
    systems.iter_mut().for_each(|system| system.sent[0].clear());
    run(&mut systems, &BOTH, &mut now, 120);
    assert_eq!(systems.each_ref().map(|system| system.sent[0].len()), [4, 120]);
    assert!(systems.iter().all(|system| system.distributing() == [true, true]));
}

#[test]
fn a_silent_partner_is_given_up_after_its_timeout_unless_frames_were_lost() {
    for (is_fast, timeout) in [(true, 3), (false, 90)] {
        let mut systems = [System::new(1, 2, is_fast), System::new(2, 2, is_fast)];
        let mut now = Instant::now();
        run(&mut systems, &BOTH, &mut now, 2);
        systems[1].is_overrun = true;
        run(&mut systems, &BOTH[..1], &mut now, timeout / 2);
        assert_eq!(systems[0].distributing(), [true, true]);
        run(&mut systems, &BOTH[..1], &mut now, timeout / 2 + 2);
        assert_eq!(systems.each_ref().map(System::distributing), [[true, false], [true, true]]);
        run(&mut systems, &BOTH, &mut now, 2);
        assert_eq!(systems[0].distributing(), [true, true]);
    }
}

#[test]
fn members_that_lead_to_two_partners_form_one_aggregate() {
    let cables = [[(0, 0), (1, 0)], [(0, 1), (2, 0)], [(0, 2), (2, 1)]];
    for (mode, expected) in [
        (AggMode::Stable, [true, false, false]),
        (AggMode::Count, [false, true, true]),
        (AggMode::Bandwidth, [false, true, true]),
    ] {
        let mut systems = [(1, 3), (2, 1), (3, 2)].map(|(id, count)| System::new(id, count, true));
        let mut now = Instant::now();
        systems[0].mode = mode;
        run(&mut systems, &cables[..1], &mut now, 2);
        run(&mut systems, &cables, &mut now, 3);
        assert_eq!(systems[0].distributing(), expected);
        assert_eq!([systems[1].distributing(), systems[2].distributing()].concat(), expected);
    }
}

#[test]
fn members_that_are_cabled_to_each_other_carry_nothing() {
    let mut systems = [System::new(1, 2, true)];
    run(&mut systems, &[[(0, 0), (0, 1)]], &mut Instant::now(), 10);
    assert_eq!(systems[0].distributing(), [false, false]);
}

#[test]
fn a_member_that_leaves_stops_its_partner_at_once() {
    let (mut systems, mut now) =
        ([System::new(1, 2, false), System::new(2, 2, false)], Instant::now());
    run(&mut systems, &BOTH, &mut now, 2);
    let frame = systems[0].ports[1].leave(MacAddr([2; 6])).unwrap();
    systems[1].ports[1].receive(&Message::parse(&frame), MacAddr([4; 6]), now);
    assert_eq!(systems[1].distributing(), [true, false]);
}

#[test]
fn a_partner_that_has_left_does_not_keep_the_bond_from_another() {
    let mut systems = [(1, 2), (2, 1), (3, 1)].map(|(id, count)| System::new(id, count, false));
    let (mut now, cables) = (Instant::now(), [[(0, 0), (1, 0)], [(0, 1), (2, 0)]]);
    run(&mut systems, &cables, &mut now, 2);
    assert_eq!(systems[0].distributing(), [true, false]);
    let frame = systems[1].ports[0].leave(MacAddr([2; 6])).unwrap();
    systems[0].ports[0].receive(&Message::parse(&frame), MacAddr([4; 6]), now);
    run(&mut systems, &cables[1..], &mut now, 4);
    assert_eq!(systems[0].distributing(), [false, true]);
}

#[test]
fn asking_for_the_slow_rate_does_not_time_the_partner_out() {
    let (mut systems, mut now) =
        ([System::new(1, 2, true), System::new(2, 2, true)], Instant::now());
    run(&mut systems, &BOTH, &mut now, 2);
    systems[0].is_fast = false;
    systems[1].sent[0].clear();
    run(&mut systems, &BOTH, &mut now, 20);
    assert!(systems[1].sent[0].len() <= 1 && systems[0].distributing() == [true, true]);
}

fn marker() -> Vec<u8> {
    let mut frame = pdu::marker_response(MacAddr([2; 6]), b"portSYSTEMid");
    frame[16] = 1;
    frame
}

#[test]
fn a_marker_is_answered_with_its_own_fields() {
    let (mut port, now) = (Port::new(1), Instant::now());
    port.set_enabled(true, now);
    let response = port.receive(&Message::parse(&marker()), MacAddr([4; 6]), now).unwrap();
    assert_eq!(response[6..30], *b"\x04\x04\x04\x04\x04\x04\x88\x09\x02\x01\x02\x10portSYSTEMid");
    assert_eq!(port.receive(&Message::parse(&response), MacAddr([4; 6]), now), None);
}

/// An input is a series of frames, each with the steps that pass before the next.
#[test]
fn fuzz_lacp() {
    let (mut systems, mut now) =
        ([System::new(1, 2, true), System::new(2, 2, true)], Instant::now());
    let mut example = Vec::new();
    for _ in 0..8 {
        run(&mut systems, &BOTH, &mut now, 1);
        example.extend(
            systems[1].ports[0].transmit(systems[1].mac, now + 100 * STEP).into_iter().flatten(),
        );
        now += 100 * STEP;
    }
    let examples =
        [example, marker(), pdu::lacpdu(MacAddr([2; 6]), &End::default(), &End::default())];
    pollmode_fuzz::bytes(5_000, examples, |input| {
        let (mut system, mut now) = (System::new(1, 2, true), Instant::now());
        system.step(now);
        for frame in input.chunks(124) {
            let (message, nth) = (Message::parse(frame), usize::from(frame[frame.len() - 1] & 1));
            if let Message::Lacp { actor, partner } = message {
                assert_eq!(Message::parse(&pdu::lacpdu(system.mac, &actor, &partner)), message);
            }
            system.ports[nth].receive(&message, system.mac, now);
            for _ in 0..=frame[frame.len() - 1] >> 1 {
                now += STEP;
                for sent in system.step(now).into_iter().flatten() {
                    let Message::Lacp { actor, partner } = Message::parse(&sent) else { panic!() };
                    let agreed = State::SYNCHRONIZATION | State::COLLECTING;
                    assert!(
                        !actor.state.contains(State::DISTRIBUTING)
                            || partner.state.contains(agreed)
                    );
                }
            }
            let used = system.ports.iter().filter(|port| port.is_selected());
            let partners: Vec<_> = used.map(|port| port.partner().map(|it| it.system)).collect();
            assert!(partners.iter().all(|it| it.is_some() && *it == partners[0]));
        }
        let mut fours = system.sent.iter().flat_map(|sent| sent.windows(4));
        assert!(fours.all(|times| times[3] - times[0] >= Duration::from_secs(1)));
    });
}
