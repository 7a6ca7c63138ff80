//! `pollmode devices`: the network cards on the PCI bus, and handing one to vfio-pci and back.

mod binding;
mod card;
pub mod usage;

pub use card::Card;
use clap::{Args, Subcommand};
use pollmode::driver::pci::Function;
use pollmode::service::printable;
use pollmode::{Error, Result};

use crate::console;
use crate::host::Host;
use crate::text::table::{self, Table};

#[derive(Args)]
pub struct Options {
    #[command(subcommand)]
    change: Option<Change>,
}

#[derive(Subcommand)]
enum Change {
    /// Hand a card to vfio-pci, until the next boot
    Bind {
        /// Its PCI address, or its interface
        card: String,
        /// Even if the host is using it, or pollmode has no driver for it
        #[arg(long)]
        force: bool,
    },
    /// Give a card back to the kernel's driver
    Unbind {
        /// Its PCI address
        card: String,
    },
}

pub fn run(options: &Options) -> Result<()> {
    let host = Host("/".into());
    let Some(change @ (Change::Bind { card: name, .. } | Change::Unbind { card: name })) =
        &options.change
    else {
        return print(&Card::all(&host));
    };
    let card = find(&host, name)?;
    match change {
        Change::Bind { force, .. } => binding::bind(&host, &card, *force)?,
        Change::Unbind { .. } => binding::unbind(&host, &card)?,
    }
    print(Card::at(&host, &card.address).as_slice())
}

fn find(host: &Host, name: &str) -> Result<Card> {
    let is_named = |card: &Card| {
        Function::at(name).is_ok_and(|function| function.address() == card.address)
            || card.interfaces.iter().any(|interface| interface == name)
    };
    Card::all(host).into_iter().find(is_named).ok_or_else(|| {
        Error::config(format!("`{}` is no network card on the PCI bus", printable(name)))
            .with_remedy("`pollmode devices` lists those")
    })
}

fn print(cards: &[Card]) -> Result<()> {
    if cards.is_empty() {
        return console::print_result("There is no network card on the PCI bus.\n");
    }
    let mut table =
        Table::new(&["ADDRESS", "DRIVER", "INTERFACE", "NODE", "GROUP", "IN USE", "OPEN WITH"]);
    for card in cards {
        let cells = [
            Some(card.address.clone()),
            card.driver.clone(),
            Some(card.interfaces.join(",")).filter(|names| !names.is_empty()),
            card.node.map(|node| node.to_string()),
            card.group.clone(),
            card.usage.clone(),
            card.opened_by(),
        ];
        table.add_texts(cells.map(|cell| cell.unwrap_or("-".to_owned())));
    }
    console::print_result(table::page(&[table]))
}
