//! End-to-end tests: real processes, real RabbitMQ and real Redis. See [`harness`].

#[allow(dead_code, unused_imports, reason = "it is a toolbox, and offers more than today's tests use")]
mod harness;

mod adoption;
mod cli;
mod cli_run;
mod dev;
mod examples;
mod files;
mod functions;
mod services;
mod spool;
mod tasks;
mod tasks_output;
