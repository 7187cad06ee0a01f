//! One file for each command. The larger ones, such as `dev`, have folders of their own.

pub mod cancel;
pub mod completions;
pub mod config;
pub mod drain;
pub mod events;
pub mod exec;
pub mod jobs;
pub mod logs;
pub mod permissions;
pub mod queues;
pub mod resources;
pub mod run;
pub mod scheduler;
pub mod schema;
pub mod setup;
pub mod status;
pub mod submit;
pub mod summary;
pub mod tasks;
pub mod update;
pub mod usage;
pub mod users;
pub mod wait;
pub mod why;
pub mod workers;
