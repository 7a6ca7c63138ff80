//! A driver's arguments: declared once, checked against that, then read without further errors.

use std::fmt;
use std::net::SocketAddr;

use super::{MemberPlan, read_secret, secret_given_twice};
use crate::header::MacAddr;
use crate::limits::MAX_QUEUES;
use crate::{DeviceSpec, Error, Result, logging};

/// The declaration of one argument.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Arg {
    /// The key.
    pub name: &'static str,
    /// What its value may be.
    pub kind: ArgKind,
    /// What it is for, in a few words.
    pub help: &'static str,
    /// The value that it has when it is not given.
    pub default: Option<&'static str>,
    /// Whether it must be given.
    pub required: bool,
    /// Whether it may be given several times.
    pub repeats: bool,
    /// Whether it is the number of queues, which a deployment gives as `queues`.
    pub counts_queues: bool,
    /// If there are any, a deployment's `queues` sets it only beside one of these arguments.
    pub(crate) counts_beside: &'static [&'static str],
}

/// What an argument's value may be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ArgKind {
    /// On or off. The key alone means on.
    Switch,
    /// A number from the first to the second, in decimal or with `0x`.
    Number(u32, u32),
    /// One of these words.
    Choice(&'static [&'static str]),
    /// Any text, of the form that this shows.
    Text(&'static str),
    /// Any text, which is never shown. The key must be `secret`. Users may give `secret_file` in its place.
    Secret,
    /// An IP address and a port.
    SocketAddress,
    /// The path of a file that is read.
    InputFile,
    /// The path of a file that is overwritten. No plan lets it be an input or another output too.
    OutputFile,
    /// Anything. It means something to DPDK and nothing here, and the user is told so.
    Ignored,
    /// Nothing. DPDK takes it and this driver cannot; the text says what to do instead.
    Refused(&'static str),
}

impl Arg {
    /// An optional argument that is given at most once.
    pub const fn new(name: &'static str, kind: ArgKind, help: &'static str) -> Self {
        Self {
            name,
            kind,
            help,
            default: None,
            required: false,
            repeats: false,
            counts_queues: false,
            counts_beside: &[],
        }
    }

    /// A switch that is off by default.
    pub(crate) const fn flag(name: &'static str, help: &'static str) -> Self {
        Self::new(name, ArgKind::Switch, help).or("0")
    }

    /// Gives it a default.
    #[must_use]
    pub const fn or(self, default: &'static str) -> Self {
        Self { default: Some(default), ..self }
    }

    /// Makes it required.
    #[must_use]
    pub const fn required(self) -> Self {
        Self { required: true, ..self }
    }

    /// Lets it be given several times.
    #[must_use]
    pub const fn repeated(self) -> Self {
        Self { repeats: true, ..self }
    }

    /// Makes it the number of queues.
    #[must_use]
    pub const fn counting_queues(self) -> Self {
        Self { counts_queues: true, ..self }
    }

    /// Likewise, for a port that has one of `others`.
    pub(crate) const fn counting_queues_beside(self, others: &'static [&'static str]) -> Self {
        Self { counts_beside: others, ..self.counting_queues() }
    }

    /// Whether it does anything here, as opposed to being ignored or refused.
    #[doc(hidden)]
    pub fn is_useful(&self) -> bool {
        !matches!(self.kind, ArgKind::Ignored | ArgKind::Refused(_))
    }

    /// Its key in a deployment's file.
    #[doc(hidden)]
    pub fn key(&self) -> String {
        self.name.replace('-', "_")
    }

    /// Reads the value of a [`ArgKind::Switch`].
    #[doc(hidden)]
    pub fn switch(text: &str) -> Option<bool> {
        match text.to_ascii_lowercase().as_str() {
            "1" | "true" | "yes" | "on" => Some(true),
            "0" | "false" | "no" | "off" => Some(false),
            _ => None,
        }
    }

    /// Reads that of a [`ArgKind::Number`].
    #[doc(hidden)]
    pub fn number(text: &str) -> Option<u32> {
        text.strip_prefix("0x")
            .map_or_else(|| text.parse(), |digits| u32::from_str_radix(digits, 16))
            .ok()
    }

    pub(crate) fn check(&self, value: &str) -> Result<()> {
        let wrong = Error::config(format!("`{}={value}` is not valid", self.name));
        let expected = match self.kind {
            ArgKind::Refused(remedy) => {
                return Err(Error::config(format!("`{}` is not supported", self.name)).with_remedy(remedy));
            }
            ArgKind::Switch if Self::switch(value).is_none() => "0 or 1".to_owned(),
            ArgKind::Number(min, max)
                if Self::number(value).is_none_or(|number| !(min..=max).contains(&number)) =>
            {
                format!("a whole number from {min} to {max}")
            }
            ArgKind::Choice(words) if !words.contains(&value) => {
                return Err(wrong.with_choices(value, words.iter().copied()));
            }
            ArgKind::SocketAddress if socket_address(value).is_none() => {
                "an IP address and a port other than 0, such as 192.0.2.1:7000 or [2001:db8::1]:7000".to_owned()
            }
            ArgKind::Text(_) | ArgKind::Secret | ArgKind::InputFile | ArgKind::OutputFile if value.is_empty() => {
                format!("`{self}`")
            }
            _ => return Ok(()),
        };
        Err(wrong.with_remedy(format!("expected {expected}")))
    }
}

impl fmt::Display for Arg {
    /// Shows how the argument is written.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let value = match self.kind {
            ArgKind::Switch => "0|1".to_owned(),
            ArgKind::Number(min, max) => format!("{min}..{max}"),
            ArgKind::Choice(words) => words.join("|"),
            ArgKind::Text(form) => form.to_owned(),
            ArgKind::Secret => "TEXT".to_owned(),
            ArgKind::SocketAddress => "IP:PORT".to_owned(),
            ArgKind::InputFile | ArgKind::OutputFile => "FILE".to_owned(),
            ArgKind::Ignored | ArgKind::Refused(_) => "ANY".to_owned(),
        };
        f.pad(&format!("{}={value}", self.name))
    }
}

/// One device's arguments, checked against its driver's declaration.
#[derive(Clone)]
pub struct Args {
    given: Vec<(&'static Arg, String)>,
    /// The devices that [`Arg::MEMBER`] names.
    pub(crate) members: Vec<MemberPlan>,
}

impl fmt::Debug for Args {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown = self
            .given()
            .map(|(arg, value)| (arg.name, if arg.kind == ArgKind::Secret { "…" } else { value }));
        f.debug_map().entries(shown).finish()
    }
}

impl Args {
    pub(crate) fn check(declared: &'static [Arg], device: &DeviceSpec) -> Result<Self> {
        let mut args = Self { given: Vec::new(), members: Vec::new() };
        for (key, value) in device.args() {
            let Some(arg) = Arg::accepted(declared).find(|arg| arg.name == key) else {
                if args.given.last().is_some_and(|(arg, _)| arg.kind == ArgKind::Secret) {
                    return Err(Error::config("the key after `secret` is unknown, and is not shown in case it is part of the secret")
                        .with_remedy("check its spelling, and use no comma in a secret"));
                }
                let unknown = Error::config(format!("unknown key `{key}`"));
                let useful = Arg::accepted(declared).filter(|arg| arg.is_useful());
                return Err(unknown.with_choices(key, useful.map(|arg| arg.name)));
            };
            if !arg.repeats && args.is_given(arg) {
                return Err(
                    Error::config(format!("`{key}` is given twice")).with_remedy("give it once")
                );
            }
            if args.given().filter(|(given, _)| given.name == key).count()
                == usize::from(MAX_QUEUES)
            {
                return Err(Error::config(format!("`{key}` is given too often"))
                    .with_remedy(format!("give it at most {MAX_QUEUES} times")));
            }
            let value = value.unwrap_or(if arg.kind == ArgKind::Switch { "1" } else { "" });
            arg.check(value)?;
            if arg.kind == ArgKind::Ignored {
                logging::info!("{}: `{key}` tunes DPDK's driver, and is ignored", device.name());
            }
            args.given.push((arg, value.to_owned()));
        }
        if let Some(path) = args.text(&Arg::SECRET_FILE)
            && let Some(secret) = declared.iter().find(|arg| arg.kind == ArgKind::Secret)
        {
            if args.is_given(secret) {
                return Err(secret_given_twice());
            }
            let text = device.secret_or_read(|| read_secret(path.as_ref()))?;
            args.given.push((secret, text));
        }
        match declared.iter().find(|arg| arg.required && !args.is_given(arg)) {
            Some(arg) => Err(Error::config(format!("`{}` is missing", arg.name))
                .with_remedy(format!("add `,{arg}`"))),
            None => Ok(args),
        }
    }

    /// Every argument that was given, in order, with its value.
    pub fn given(&self) -> impl Iterator<Item = (&Arg, &str)> {
        self.given.iter().map(|(arg, value)| (*arg, value.as_str()))
    }

    /// Whether both name one device of `driver`. Its required arguments are those that identify a device.
    pub(crate) fn names_device_of(&self, other: &Self, driver: &dyn super::Driver) -> bool {
        let mut naming = driver.arguments().iter().filter(|arg| arg.required).peekable();
        naming.peek().is_some() && naming.all(|arg| self.text(arg) == other.text(arg))
    }

    /// These arguments, and then those of each member.
    pub(crate) fn with_members(&self) -> impl Iterator<Item = &Self> {
        std::iter::once(self).chain(self.members.iter().map(|member| &member.args))
    }

    /// Whether the device or a member reads or writes a file.
    pub(crate) fn has_files(&self) -> bool {
        let mut all = self.with_members().flat_map(Self::given);
        all.any(|(arg, _)| matches!(arg.kind, ArgKind::InputFile | ArgKind::OutputFile))
    }

    /// Whether all that the device sends goes to files.
    pub(crate) fn writes_only_files(&self) -> bool {
        match &self.members[..] {
            [] => self.given().any(|(arg, _)| arg.kind == ArgKind::OutputFile),
            members => members.iter().all(|member| member.args.writes_only_files()),
        }
    }

    /// Whether `arg` was given.
    pub fn is_given(&self, arg: &Arg) -> bool {
        self.given().any(|(given, _)| given == arg)
    }

    /// The value of `arg`, or its default.
    pub fn text(&self, arg: &Arg) -> Option<&str> {
        self.given().find(|(given, _)| *given == arg).map(|(_, value)| value).or(arg.default)
    }

    /// The value of a [`ArgKind::Number`], or its default.
    pub fn number(&self, arg: &Arg) -> Option<u32> {
        Arg::number(self.text(arg)?)
    }

    /// The value of a [`ArgKind::SocketAddress`], or its default.
    pub fn socket_address(&self, arg: &Arg) -> Option<SocketAddr> {
        socket_address(self.text(arg)?)
    }

    /// The unicast MAC address, if `arg` gives one.
    pub(crate) fn mac(&self, arg: &Arg) -> Result<Option<MacAddr>> {
        let parse = |text: &str| {
            let is_unicast = |mac: &MacAddr| !mac.is_multicast() && mac.0 != [0; 6];
            text.parse().ok().filter(is_unicast).ok_or_else(|| {
                Error::config(format!("`{}={text}` is not valid", arg.name))
                    .with_remedy("expected a unicast address such as 02:00:00:00:00:01")
            })
        };
        self.text(arg).map(parse).transpose()
    }

    /// Whether a [`ArgKind::Switch`] is on.
    pub fn is_on(&self, arg: &Arg) -> bool {
        self.text(arg).and_then(Arg::switch).unwrap_or(false)
    }
}

fn socket_address(text: &str) -> Option<SocketAddr> {
    text.parse().ok().filter(|address: &SocketAddr| address.port() != 0)
}
