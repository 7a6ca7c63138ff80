//! RSS. All of this can change under traffic.

use pollmode::{PortConfig, Rss, RssConfig, RssFields, RssFunction, RssOnly};

use super::{Arguments, CommandError, CommandResult, Session, port, reply};
use crate::console;
use crate::testpmd::display;
use crate::testpmd::prompt::syntax;

fn settings(port: &PortConfig) -> RssConfig {
    port.toeplitz().unwrap_or(RssConfig::new(RssFields::IP))
}

fn edit(port: &mut PortConfig, change: impl FnOnce(&mut RssConfig)) {
    let mut rss = settings(port);
    change(&mut rss);
    port.rss = Rss::Toeplitz(rss);
}

fn named_fields(args: &Arguments<'_>) -> RssFields {
    let named = RssFields::NAMES.iter().find(|(name, _)| *name == args.text("TYPE"));
    named
        .map_or(if args.has("none") { RssFields::empty() } else { RssFields::IP }, |(_, fields)| {
            *fields
        })
}

pub fn fields(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    let fields = named_fields(args);
    let change = |rss: &mut RssConfig| {
        rss.fields = fields;
        rss.options.only = RssOnly::empty();
        rss.table.take_if(|_| args.has("default"));
    };
    session.configure(&session.ports(), |port| edit(port, change)).map_err(|error| {
        CommandError::new("Configuration of RSS hash failed with error", error)
            .at(args.span("TYPE"))
    })?;
    edit(&mut session.settings.port, change);
    reply(format_args!("rss_hf {:#x}\n", display::rss_mask(fields)))
}

/// These leave the kinds of packet that are hashed as they are.
pub fn part(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    let change = |RssConfig { options, .. }: &mut RssConfig| match RssOnly::NAMES
        .iter()
        .find(|(name, _)| args.has(name))
    {
        Some((_, end)) => options.only |= *end,
        None => options.inner = args.has("level-inner"),
    };
    session.configure(&session.ports(), |port| edit(port, change))?;
    edit(&mut session.settings.port, change);
    Ok(())
}

pub fn function(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    let named = RssFunction::NAMES.into_iter().find(|(name, _)| args.has(name));
    let function = named.map(|(_, function)| function).unwrap_or_default();
    Ok(session.configure(&[port(session, args)?], |port| {
        edit(port, |rss| (rss.options.function, rss.symmetric) = (function, false));
    })?)
}

pub fn key(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    let RssConfig { fields, key, key_tail, .. } =
        RssConfig::new(named_fields(args)).with_hex_key(args.text("KEY")).ok_or_else(|| {
            let headline = format!("key length: {} invalid", args.text("KEY").len());
            CommandError::new(headline, "expected 80 hexadecimal digits, or 104")
                .at(args.span("KEY"))
        })?;
    Ok(session.configure(&[port(session, args)?], |port| {
        edit(port, |rss| (rss.fields, rss.key, rss.key_tail) = (fields, key, key_tail));
    })?)
}

fn table(port: &PortConfig) -> Result<Vec<u16>, CommandError> {
    Ok(settings(port).effective_table(port.rx_queues).map_err(pollmode::Error::config)?)
}

pub fn entries(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    let port = port(session, args)?;
    let config = port.info().config;
    let (mut table, queues) = (table(&config)?, config.rx_queues);
    let size = table.len();
    for [index, queue] in syntax::groups(args.text("ENTRIES")).unwrap_or_default() {
        if index >= size as u64 || queue >= queues.into() {
            let advice = format!(
                "in ({index},{queue}), expected an index below {size} and a queue below {queues}"
            );
            return Err(CommandError::new("Invalid RSS Redirection Table config entered", advice)
                .at(args.span("ENTRIES")));
        }
        table[index as usize] = queue as u16;
    }
    let text = format!("The reta size of port {} is {size}\n", port.id());
    let changed =
        session.configure(&[port], |port| edit(port, |rss| rss.table = Some(table.clone())));
    changed.map_err(|error| CommandError::new("Bad redirection table parameter", error))?;
    reply(text)
}

pub fn show(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    reply(display::rss_hash(
        port(session, args)?.info().config.toeplitz().as_ref(),
        args.has("key"),
    ))
}

pub fn show_table(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    let table = table(&port(session, args)?.info().config)?;
    let size = args.number("N") as usize;
    let entries = table
        .get(..size)
        .ok_or_else(|| args.wrong("N", format!("the table has {} entries", table.len())))?;
    let masks = syntax::masks(args.text("MASKS")).unwrap_or_default();
    for (index, queue) in entries.iter().enumerate() {
        if masks.get(index / 64).is_some_and(|mask| mask >> (index % 64) & 1 == 1) {
            console::print(format_args!(
                "RSS RETA configuration: hash index={index}, queue={queue}\n"
            ));
        }
    }
    Ok(())
}
