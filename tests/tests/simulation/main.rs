//! The rules under simulation: a fixed sample of seeds, and what earlier seeds found.

mod finds;
mod sample;
