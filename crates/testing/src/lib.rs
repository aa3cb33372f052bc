//! What the tests of several crates share.

mod faulty;
mod fuzz;
mod mutation;

pub use faulty::Faulty;
pub use fuzz::{Case, fuzz};
pub use mutation::mutate;
