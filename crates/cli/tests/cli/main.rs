//! The `dwell` program from end to end, on tiny random models.

mod attach;
mod bad_input;
#[cfg(unix)]
mod chat;
#[cfg(unix)]
mod chat_commands;
mod chat_pipes;
mod circuit;
mod embed;
mod foreign_files;
mod helper;
mod host_memory;
mod library;
#[cfg(target_os = "linux")]
mod limits;
mod measure;
mod names;
mod plan;
mod process;
mod reply_options;
mod run;
mod safetensors;
mod serve;
mod speculation;
#[cfg(unix)]
mod terminal;
mod watch;
