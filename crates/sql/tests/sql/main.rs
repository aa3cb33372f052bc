//! One binary for all tests, as each links DataFusion.

mod generator;
mod joins;
mod models;
mod queries;
mod rules;
mod world;
