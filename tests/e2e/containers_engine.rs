//! A cluster whose workers use this machine's Docker engine, and a tiny image of local programs.

use std::collections::HashMap;
use std::ops::Deref;

use bollard::Docker;
use bollard::query_parameters::{
    CreateImageOptionsBuilder, ListContainersOptionsBuilder, ListNetworksOptionsBuilder, RemoveContainerOptionsBuilder,
    RemoveImageOptions,
};
use futures_util::TryStreamExt;

use crate::harness::*;

const SOCKET: &str = "/var/run/docker.sock";
const PACK: &str = r#"
    set -e
    mkdir -p root/bin root/app
    cc -o root/bin/tcp "$1"
    for name in sh cat df head id mkdir sleep tail touch $3; do cp "$(command -v $name)" root/bin/; done
    for library in $(ldd root/bin/* "$2" | grep -o '/[^ :]*' | sort -u); do
        case $library in /bin/* | "$2") ;; *) cp -L --parents "$library" root/ ;; esac
    done
    tar -C root --owner 0 --group 0 -c ."#;

/// The fields drop in this order: the processes end before the engine is tidied.
pub struct Rig {
    cluster: Cluster,
    pub engine: Engine,
}

pub struct Engine {
    pub docker: Docker,
    pub image: String,
    namespace: String,
}

impl Rig {
    /// With a scheduler.
    pub fn new() -> Self {
        Self::with_programs(&[])
    }

    /// Its image has these programs too, and the libraries that fairq needs.
    pub fn with_programs(names: &[&str]) -> Self {
        let cluster = Cluster::new();
        let connect =
            async { Docker::connect_with_unix(SOCKET, 120, bollard::API_DEFAULT_VERSION)?.negotiate_version().await };
        let (docker, image) = (block_on(connect).unwrap(), format!("fairq-test-{}", cluster.namespace));
        let pack = cluster
            .program("sh")
            .args(["-c", PACK, "pack"])
            .args([source("tests/e2e/stand_ins/tcp.c"), cluster.fairq()])
            .args([names.join(" ")])
            .run();
        assert_eq!(pack.code, 0, "{}", pack.stderr);
        let options = CreateImageOptionsBuilder::new().from_src("-").repo(&image).build();
        let import = docker.create_image(Some(options), Some(bollard::body_full(pack.stdout_bytes.into())), None);
        block_on(import.try_collect::<Vec<_>>()).unwrap();
        let engine = Engine { docker, image, namespace: cluster.namespace.clone() };
        cluster.scheduler().start();
        Self { cluster, engine }
    }

    /// It runs containers, and mounts the test's directory in them.
    pub fn worker(&self, name: &str) -> Launch<'_> {
        self.cluster.worker(name).args(["--containers", SOCKET, "--mount", self.path("").to_str().unwrap()])
    }

    /// A job in the image, which runs in the test's directory unless `fields` say otherwise.
    pub fn job(&self, fields: Value) -> Value {
        let mut job = json!({"image": self.engine.image, "cwd": self.path("")});
        job.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        job.as_object_mut().unwrap().retain(|_, value| !value.is_null());
        job
    }

    #[track_caller]
    pub fn wait_for_file(&self, name: &str) {
        eventually(&format!("a task has made {name}"), || self.path(name).exists(), |exists| *exists);
    }

    #[track_caller]
    pub fn assert_nothing_is_left(&self) {
        assert_eq!((self.engine.containers(), self.engine.networks()), (vec![], vec![]));
    }
}

impl Deref for Rig {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}

impl Engine {
    /// The ids of this cluster's containers.
    pub fn containers(&self) -> Vec<String> {
        let options = ListContainersOptionsBuilder::new().all(true).filters(&self.filter()).build();
        block_on(self.docker.list_containers(Some(options))).unwrap().into_iter().filter_map(|found| found.id).collect()
    }

    pub fn networks(&self) -> Vec<String> {
        let options = ListNetworksOptionsBuilder::new().filters(&self.filter()).build();
        block_on(self.docker.list_networks(Some(options))).unwrap().into_iter().filter_map(|found| found.id).collect()
    }

    pub fn remove(&self, container: &str) {
        let options = RemoveContainerOptionsBuilder::new().force(true).build();
        block_on(self.docker.remove_container(container, Some(options))).ok();
    }

    fn filter(&self) -> HashMap<&str, Vec<String>> {
        [("label", vec![format!("fairq.namespace={}", self.namespace)])].into()
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.containers().iter().for_each(|container| self.remove(container));
        for network in self.networks() {
            block_on(self.docker.remove_network(&network)).ok();
        }
        block_on(self.docker.remove_image(&self.image, None::<RemoveImageOptions>, None)).ok();
    }
}
