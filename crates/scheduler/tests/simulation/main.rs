//! Runs the scheduler against a fake model that can tell if it was handed a wrong, stale or foreign page or slot.

mod fake_model;
mod random_traffic;
mod scenarios;
mod world;
