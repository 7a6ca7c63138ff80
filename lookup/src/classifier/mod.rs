//! Many rules with prefixes, ranges and priorities.
