//! End-to-end tests: real processes, real RabbitMQ and real Redis. See [`harness`].

#[allow(dead_code, unused_imports, reason = "it is a toolbox, and offers more than today's tests use")]
mod harness;

mod accounting;
mod adoption;
mod arrays;
mod bad_input;
mod cancel;
mod cli;
mod cli_run;
mod configuration;
mod containers;
mod containers_engine;
mod containers_gangs;
mod dependencies;
mod dev;
mod examples;
mod exec;
mod fault_run;
mod feed;
mod files;
mod functions;
mod gangs;
mod identity;
mod keys;
mod leadership;
mod ledger;
mod lists;
mod lost_workers;
mod odd_messages;
mod outages;
mod policy;
mod queues;
mod replication;
mod replies;
mod retries;
mod run_as;
mod runs;
mod scheduling;
mod services;
mod spool;
mod storage;
mod tasks;
mod tasks_output;
mod witness;
