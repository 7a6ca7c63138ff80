//! The flags that make a capture rotate, with tcpdump's letters and its units for bare numbers.

use std::time::Duration;

use clap::{ArgGroup, Args, value_parser};
use pollmode::{Error, RecorderLimits, Result};

use crate::values::{self, Parsed};

#[derive(Args)]
#[group(skip)]
#[command(group = ArgGroup::new("rotates").multiple(true))]
pub struct Rotation {
    /// Begin a new file, named after the time, before one passes this size; a bare number is MB
    #[arg(short = 'C', long, value_name = "SIZE", value_parser = size, group = "rotates")]
    rotate_size: Option<u64>,

    /// Finish each file this long after its first packet; a bare number is seconds
    #[arg(short = 'G', long, value_name = "TIME", value_parser = values::duration, group = "rotates")]
    rotate_interval: Option<Duration>,

    /// Keep at most this many finished files, and delete the oldest
    #[arg(short = 'W', long, value_name = "N", value_parser = value_parser!(u64).range(1..), requires = "rotates")]
    max_files: Option<u64>,

    /// Keep at most this much in finished files, and delete the oldest
    #[arg(long, value_name = "SIZE", value_parser = size, requires = "rotates")]
    max_total_size: Option<u64>,
}

impl Rotation {
    pub fn is_on(&self) -> bool {
        self.rotate_size.is_some() || self.rotate_interval.is_some()
    }

    /// Those of the files, if they rotate.
    pub fn limits(&self) -> Result<Option<RecorderLimits>> {
        let Self { rotate_size, rotate_interval, max_files, max_total_size } = *self;
        if rotate_size.zip(max_total_size).is_some_and(|(one, all)| one > all) {
            return Err(Error::config("--rotate-size is more than --max-total-size")
                .with_remedy("make it a fraction of that"));
        }
        let limits = RecorderLimits { rotate_size, rotate_interval, max_files, max_total_size };
        Ok(self.is_on().then_some(limits))
    }
}

fn size(text: &str) -> Parsed<u64> {
    let unit = if text.parse::<f64>().is_ok() { "MB" } else { "" };
    let size = parse_size::parse_size(format!("{text}{unit}")).ok().filter(|&size| size >= 1024);
    size.ok_or_else(|| "expected a size of 1KiB or more, such as 500MB or 2GiB".into())
}
