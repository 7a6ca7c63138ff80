//! One member's machines: receive (5.4.12), periodic transmission (5.4.13), mux (5.4.15) and transmit (5.4.16).
//!
//! The actor is always active. A member is attached as soon as it is selected, so the mux machine's states follow
//! from the selection and from what the partner last said.

use std::time::{Duration, Instant};

use super::pdu::{self, End, Identity, Message, State};
use crate::header::{Be16, MacAddr};

const FAST_PERIOD: Duration = Duration::from_secs(1);
const SLOW_PERIOD: Duration = Duration::from_secs(30);
/// A partner is given up after so many periods, and at most so many LACPDUs are sent in a fast one.
const PERIODS: u32 = 3;

/// A partner may wait two seconds before it attaches a link.
const SYNC_WAIT: Duration = Duration::from_secs(3);

/// As Linux has them by default. All members have one key, so the partner's keys alone decide what aggregates.
const SYSTEM_PRIORITY: u16 = 0xffff;
const PORT_PRIORITY: u16 = 0xff;
const KEY: u16 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Receive {
    Disabled,
    /// Until then.
    Current(Instant),
    Expired(Instant),
    Defaulted,
}

#[expect(clippy::struct_excessive_bools, reason = "the standard has them as separate variables")]
pub(crate) struct Port {
    identity: Identity,
    is_fast: bool,
    receive: Receive,
    /// What the partner last said of itself. It is in sync only if it had the actor right.
    partner: Option<End>,
    is_selected: bool,
    /// Since when the partner has been out of sync with a member that is selected, and whether that was too long.
    waits_since: Option<Instant>,
    is_refused: bool,
    /// Whether the partner has the actor wrong.
    needs_to_transmit: bool,
    /// The actor as the last LACPDU had it, and the times of the last few, the newest first.
    told: Option<End>,
    sent_at: [Option<Instant>; PERIODS as usize],
}

impl Port {
    pub(crate) fn new(number: u16) -> Self {
        Self {
            identity: Identity {
                system_priority: Be16::new(SYSTEM_PRIORITY),
                key: Be16::new(KEY),
                port_priority: Be16::new(PORT_PRIORITY),
                port: Be16::new(number),
                ..Identity::default()
            },
            is_fast: false,
            receive: Receive::Disabled,
            partner: None,
            is_selected: false,
            waits_since: None,
            is_refused: false,
            needs_to_transmit: false,
            told: None,
            sent_at: Default::default(),
        }
    }

    pub(crate) fn configure(&mut self, system: MacAddr, is_fast: bool, now: Instant) {
        if std::mem::replace(&mut self.identity.system, system) != system {
            self.change_partner(|state| state.remove(State::SYNCHRONIZATION));
        }
        // The partner is about to send at the new rate.
        if std::mem::replace(&mut self.is_fast, is_fast) != is_fast
            && let Receive::Current(_) = self.receive
        {
            self.receive = Receive::Current(now + self.timeout());
        }
    }

    fn change_partner(&mut self, change: impl FnOnce(&mut State)) {
        if let Some(partner) = &mut self.partner {
            change(&mut partner.state);
        }
    }

    pub(crate) fn set_enabled(&mut self, is_enabled: bool, now: Instant) {
        if !is_enabled {
            (self.receive, self.is_selected, self.told) = (Receive::Disabled, false, None);
            self.partner = None;
        } else if self.receive == Receive::Disabled {
            self.expire(now);
        }
    }

    fn expire(&mut self, now: Instant) {
        self.receive = Receive::Expired(now + PERIODS * FAST_PERIOD);
        self.change_partner(|state| {
            *state = (*state - State::SYNCHRONIZATION) | State::SHORT_TIMEOUT;
        });
    }

    fn timeout(&self) -> Duration {
        PERIODS * if self.is_fast { FAST_PERIOD } else { SLOW_PERIOD }
    }

    /// Returns the frame that answers a marker.
    pub(crate) fn receive(
        &mut self,
        message: &Message,
        source: MacAddr,
        now: Instant,
    ) -> Option<Vec<u8>> {
        match *message {
            _ if self.receive == Receive::Disabled => {}
            Message::Marker(request) => return Some(pdu::marker_response(source, &request)),
            // Members that are cabled to each other must not aggregate (5.4.14.1).
            _ if message.is_from(self.identity.system) => {}
            Message::Lacp { actor: mut partner, partner: echo } => {
                let own = self.actor();
                let agrees =
                    |bits| echo.identity == own.identity && echo.state & bits == own.state & bits;
                let is_individual = !partner.state.contains(State::AGGREGATION);
                if !agrees(State::AGGREGATION) && !is_individual {
                    partner.state.remove(State::SYNCHRONIZATION);
                }
                self.needs_to_transmit |= !agrees(
                    State::ACTIVE
                        | State::SHORT_TIMEOUT
                        | State::AGGREGATION
                        | State::SYNCHRONIZATION,
                );
                let aggregate = self.aggregate();
                (self.partner, self.receive) =
                    (Some(partner), Receive::Current(now + self.timeout()));
                if self.aggregate() != aggregate {
                    (self.is_selected, self.waits_since, self.is_refused) = (false, None, false);
                }
            }
            Message::Other => {}
        }
        None
    }

    /// If the member `may_have_lost` frames, the partner's silence proves nothing: a full ring drops LACPDUs too.
    pub(crate) fn run_timer(&mut self, may_have_lost: bool, now: Instant) {
        match self.receive {
            Receive::Current(_) if may_have_lost => {
                self.receive = Receive::Current(now + self.timeout());
            }
            Receive::Current(until) if now >= until => self.expire(now),
            Receive::Expired(until) if now >= until => {
                (self.receive, self.partner, self.is_selected) = (Receive::Defaulted, None, false);
            }
            _ => {}
        }
        let is_awaited = self.partner.is_some_and(|it| !it.state.contains(State::SYNCHRONIZATION));
        self.waits_since =
            (is_awaited && self.is_selected).then(|| self.waits_since.unwrap_or(now));
        self.is_refused = is_awaited
            && (self.is_refused || self.waits_since.is_some_and(|since| now - since >= SYNC_WAIT));
    }

    /// Whether its partner answers, but does not use this link.
    pub(super) fn is_refused(&self) -> bool {
        self.is_refused
    }

    pub(crate) fn partner(&self) -> Option<Identity> {
        self.partner.map(|partner| partner.identity)
    }

    /// What the members of one aggregate have in common: the partner's system and key. An individual link also
    /// has its own number.
    pub(super) fn aggregate(&self) -> Option<Identity> {
        let End { identity, state } = self.partner?;
        let port =
            if state.contains(State::AGGREGATION) { Be16::new(0) } else { self.identity.port };
        Some(Identity { port, port_priority: Be16::new(0), ..identity })
    }

    pub(crate) fn set_selected(&mut self, is_selected: bool) {
        self.is_selected = is_selected;
    }

    pub(crate) fn is_selected(&self) -> bool {
        self.is_selected
    }

    pub(crate) fn is_distributing(&self) -> bool {
        self.actor().state.contains(State::DISTRIBUTING)
    }

    /// Whether the partner has been invited to send to this member, or says that it does.
    pub(crate) fn may_be_sent_to(&self) -> bool {
        self.is_selected
            || self.told.is_some_and(|it| it.state.contains(State::SYNCHRONIZATION))
            || self.partner.is_some_and(|it| it.state.contains(State::DISTRIBUTING))
    }

    fn actor(&self) -> End {
        let partner = self.partner.unwrap_or_default().state;
        let collects = self.is_selected && partner.contains(State::SYNCHRONIZATION);
        let mut state = State::ACTIVE | State::AGGREGATION;
        state.set(State::SHORT_TIMEOUT, self.is_fast);
        state.set(State::SYNCHRONIZATION, self.is_selected);
        state.set(State::COLLECTING, collects);
        state.set(State::DISTRIBUTING, collects && partner.contains(State::COLLECTING));
        state.set(State::DEFAULTED, self.partner.is_none());
        state.set(State::EXPIRED, matches!(self.receive, Receive::Expired(_)));
        End { identity: self.identity, state }
    }

    /// The LACPDU that is due, if one is.
    pub(crate) fn transmit(&mut self, source: MacAddr, now: Instant) -> Option<Vec<u8>> {
        let is_slow = self.partner.is_some_and(|it| !it.state.contains(State::SHORT_TIMEOUT));
        let has_passed = |since: Option<Instant>, time| since.is_none_or(|it| now - it >= time);
        let ([newest, .., oldest], actor) = (self.sent_at, self.actor());
        let is_due = self.needs_to_transmit
            || self.told != Some(actor)
            || has_passed(newest, if is_slow { SLOW_PERIOD } else { FAST_PERIOD });
        if self.receive == Receive::Disabled || !is_due || !has_passed(oldest, FAST_PERIOD) {
            return None;
        }
        self.sent_at.rotate_right(1);
        (self.sent_at[0], self.told, self.needs_to_transmit) = (Some(now), Some(actor), false);
        Some(pdu::lacpdu(source, &actor, &self.partner.unwrap_or_default()))
    }

    /// Forgets the partner. Returns the LACPDU that tells it so, if it may be sending to this member.
    pub(crate) fn leave(&mut self, source: MacAddr) -> Option<Vec<u8>> {
        let must_tell = self.may_be_sent_to();
        self.is_selected = false;
        let frame = pdu::lacpdu(source, &self.actor(), &self.partner.unwrap_or_default());
        *self = Self::new(self.identity.port.get());
        must_tell.then_some(frame)
    }
}
