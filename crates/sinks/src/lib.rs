//! Copies of published tables in outside systems.
