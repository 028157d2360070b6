//! The engine through its public interface, on scripted and on random models.

mod batching;
mod disk;
mod drafters;
mod encoding;
mod models;
mod prefixes;
mod queuing;
mod requests;
mod rig;
mod speculation;
mod status;
