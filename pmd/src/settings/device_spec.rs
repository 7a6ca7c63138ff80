//! A device's name and arguments, as DPDK spells them.

use std::fmt::{self, Display};
use std::str::FromStr;
use std::sync::{Arc, OnceLock};

use crate::{Error, Result};

/// A device's name and arguments, such as `net_pcap0,rx_pcap=in.pcap`.
#[derive(Clone)]
pub struct DeviceSpec {
    name: String,
    args: Vec<(String, Option<String>)>,
    /// The members of a bond that have arguments.
    members: Vec<Self>,
    /// What `secret_file` held. Every change makes a new plan, and by then a pipe is empty and a file may be gone.
    secret: Arc<OnceLock<String>>,
}

impl DeviceSpec {
    pub(crate) const MEMBER: &str = "member";

    /// A device with no arguments.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), args: Vec::new(), members: Vec::new(), secret: Arc::default() }
    }

    /// Adds an argument. Unlike in the parsed form, the value may contain commas.
    #[must_use]
    pub fn with(mut self, key: impl Into<String>, value: impl Display) -> Self {
        self.args.push((key.into(), Some(value.to_string())));
        Self { secret: Arc::default(), ..self }
    }

    /// Adds a member to a bond.
    #[must_use]
    pub fn with_member(mut self, member: Self) -> Self {
        self.args.push((Self::MEMBER.to_owned(), Some(member.name.clone())));
        self.members.extend((!member.args.is_empty()).then_some(member));
        self
    }

    /// The members of a bond, in order.
    pub fn members(&self) -> impl Iterator<Item = Self> {
        let names = self.args().filter_map(|(key, name)| name.filter(|_| key == Self::MEMBER));
        names.map(|name| self.member_named(name).cloned().unwrap_or_else(|| Self::new(name)))
    }

    fn member_named(&self, name: &str) -> Option<&Self> {
        self.members.iter().find(|member| member.name == name)
    }

    /// Whether the two differ at most in their own names.
    pub(crate) fn has_arguments_of(&self, other: &Self) -> bool {
        (&self.args, &self.members) == (&other.args, &other.members)
    }

    /// Adds the arguments of another, as they were given.
    pub(crate) fn with_all<'a>(
        mut self,
        args: impl IntoIterator<Item = (&'a str, Option<&'a str>)>,
    ) -> Self {
        self.args.extend(
            args.into_iter().map(|(key, value)| (key.to_owned(), value.map(str::to_owned))),
        );
        self
    }

    /// The secret from `secret_file`, which `read` is asked for only once among this and its clones.
    pub(crate) fn secret_or_read(&self, read: impl FnOnce() -> Result<String>) -> Result<String> {
        let secret = self.secret.get().cloned().map_or_else(read, Ok)?;
        Ok(self.secret.get_or_init(|| secret).clone())
    }

    /// The name, which begins with the driver's.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The name as a full PCI address, if it is one. The domain may be left out, as in `03:00.0`.
    pub fn pci_address(&self) -> Option<String> {
        let (slot, function) =
            self.name.strip_prefix("pci:").unwrap_or(&self.name).split_once('.')?;
        let hex = |digits: &str| u32::from_str_radix(digits, 16).ok();
        let (domain, bus, device) = match *slot.split(':').map(hex).collect::<Option<Vec<_>>>()? {
            [bus, device] => (0, bus, device),
            [domain, bus, device] => (domain, bus, device),
            _ => return None,
        };
        Some(format!("{domain:04x}:{bus:02x}:{device:02x}.{:x}", hex(function)?))
    }

    /// The keys in order, each with its value if it has one.
    pub fn args(&self) -> impl Iterator<Item = (&str, Option<&str>)> {
        self.args.iter().map(|(key, value)| (key.as_str(), value.as_deref()))
    }
}

impl PartialEq for DeviceSpec {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name && self.has_arguments_of(other)
    }
}

impl Eq for DeviceSpec {}

impl fmt::Debug for DeviceSpec {
    /// It ends at a secret, since what follows a comma may be more of it.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)?;
        for (key, value) in self.args() {
            let member = value.filter(|_| key == Self::MEMBER).and_then(|it| self.member_named(it));
            if let Some(member) = member {
                let text = format!("{member:?}");
                write!(f, ",{key}={})", text.replacen(',', "(", 1))?;
                if text.ends_with('…') {
                    return Ok(());
                }
                continue;
            }
            match value {
                _ if key == "secret" => return f.write_str(",secret=…"),
                Some(value) => write!(f, ",{key}={value}")?,
                None => write!(f, ",{key}")?,
            }
        }
        Ok(())
    }
}

impl FromStr for DeviceSpec {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut parts = text.split(',').map(str::trim_start);
        let name = parts.next().filter(|name| !name.is_empty() && !name.contains('=')).ok_or_else(
            || {
                Error::config("the arguments do not begin with a device's name")
                    .with_remedy("write it like `net_pcap0,rx_pcap=in.pcap`")
            },
        )?;
        let mut device = Self::new(name);
        while let Some(part) = parts.find(|part| !part.is_empty()) {
            match part.split_once('=') {
                // DPDK wrote `slave` until 23.11.
                Some((Self::MEMBER | "slave", member)) if name.contains("_bond") => {
                    device = device.with_member(member_from(member, &mut parts)?);
                }
                Some((key, value)) => device.args.push((key.to_owned(), Some(value.to_owned()))),
                None => device.args.push((part.to_owned(), None)),
            }
        }
        Ok(device)
    }
}

/// Reads `NAME` or `NAME(KEY=VALUE,…)`, which begins with `first` and may go on in the `rest` of the parts.
fn member_from<'a>(first: &'a str, rest: &mut dyn Iterator<Item = &'a str>) -> Result<DeviceSpec> {
    let Some((name, first)) = first.split_once('(') else { return Ok(DeviceSpec::new(first)) };
    let mut member = DeviceSpec::new(name);
    for part in std::iter::once(first).chain(rest) {
        let last = part.strip_suffix(')');
        let argument = Some(last.unwrap_or(part)).filter(|text| !text.is_empty());
        member = member.with_all(argument.map(|text| {
            text.split_once('=').map_or((text, None), |(key, value)| (key, Some(value)))
        }));
        if last.is_some() {
            return Ok(member);
        }
    }
    Err(Error::config(format!("the arguments of the member `{name}` have no `)`"))
        .with_remedy("write it like `member=net_af_packet0(iface=eth1)`"))
}
