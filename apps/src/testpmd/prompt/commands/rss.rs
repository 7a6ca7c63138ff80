//! RSS. All of this can change under traffic.

use pollmode::{PortConfig, Rss, RssConfig, RssFields, RssKey};

use super::{port, reply};
use crate::console;
use crate::testpmd::display;
use crate::testpmd::prompt::refusal::{Outcome, Refusal};
use crate::testpmd::prompt::syntax;
use crate::testpmd::prompt::syntax::Words;
use crate::testpmd::session::Session;

fn settings(port: &PortConfig) -> RssConfig {
    port.toeplitz().unwrap_or(RssConfig::new(RssFields::IP))
}

fn edit(port: &mut PortConfig, change: impl FnOnce(&mut RssConfig)) {
    let mut rss = settings(port);
    change(&mut rss);
    port.rss = Rss::Toeplitz(rss);
}

fn named_fields(words: &Words<'_>) -> RssFields {
    let named = RssFields::NAMES.iter().find(|(name, _)| *name == words.text("TYPE"));
    named.map_or(
        if words.has("none") { RssFields::empty() } else { RssFields::IP },
        |(_, fields)| *fields,
    )
}

pub fn fields(session: &mut Session<'_>, words: &Words<'_>) -> Outcome {
    let fields = named_fields(words);
    let change = |rss: &mut RssConfig| {
        rss.fields = fields;
        rss.table.take_if(|_| words.has("default"));
    };
    session.configure(&session.ports(), |port| edit(port, change)).map_err(|error| {
        Refusal::new("Configuration of RSS hash failed with error", error).at(words.span("TYPE"))
    })?;
    edit(&mut session.settings.port, change);
    reply(format_args!("rss_hf {:#x}\n", display::rss_mask(fields)))
}

pub fn key(session: &mut Session<'_>, words: &Words<'_>) -> Outcome {
    let (fields, key) =
        (named_fields(words), RssKey::from_hex(words.text("KEY")).unwrap_or_default());
    Ok(session.configure(&[port(session, words)?], |port| {
        edit(port, |rss| (rss.fields, rss.key) = (fields, key));
    })?)
}

fn table(port: &PortConfig) -> Result<Vec<u16>, Refusal> {
    Ok(settings(port).effective_table(port.rx_queues).map_err(pollmode::Error::config)?)
}

pub fn entries(session: &mut Session<'_>, words: &Words<'_>) -> Outcome {
    let port = port(session, words)?;
    let config = port.info().config;
    let (mut table, queues) = (table(&config)?, config.rx_queues);
    let size = table.len();
    for [index, queue] in syntax::groups(words.text("ENTRIES")).unwrap_or_default() {
        if index >= size as u64 || queue >= queues.into() {
            let advice = format!(
                "in ({index},{queue}), expected an index below {size} and a queue below {queues}"
            );
            return Err(Refusal::new("Invalid RSS Redirection Table config entered", advice)
                .at(words.span("ENTRIES")));
        }
        table[index as usize] = queue as u16;
    }
    let text = format!("The reta size of port {} is {size}\n", port.id());
    let changed =
        session.configure(&[port], |port| edit(port, |rss| rss.table = Some(table.clone())));
    changed.map_err(|error| Refusal::new("Bad redirection table parameter", error))?;
    reply(text)
}

pub fn show(session: &mut Session<'_>, words: &Words<'_>) -> Outcome {
    reply(display::rss_hash(
        port(session, words)?.info().config.toeplitz().as_ref(),
        words.has("key"),
    ))
}

pub fn show_table(session: &mut Session<'_>, words: &Words<'_>) -> Outcome {
    let table = table(&port(session, words)?.info().config)?;
    let size = words.number("N") as usize;
    let entries = table
        .get(..size)
        .ok_or_else(|| words.wrong("N", format!("the table has {} entries", table.len())))?;
    let masks = syntax::masks(words.text("MASKS")).unwrap_or_default();
    for (index, queue) in entries.iter().enumerate() {
        if masks.get(index / 64).is_some_and(|mask| mask >> (index % 64) & 1 == 1) {
            console::print(format_args!(
                "RSS RETA configuration: hash index={index}, queue={queue}\n"
            ));
        }
    }
    Ok(())
}
