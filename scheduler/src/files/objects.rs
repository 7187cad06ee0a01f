//! Where the store's objects are: a folder, or a bucket of S3.

use std::error::Error as _;
use std::fs::DirBuilder;
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use fairq_common::{Refusal, json, passwords, text, units};
use futures_util::{Stream, StreamExt, stream};
use object_store::aws::AmazonS3Builder;
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{Error, ObjectStore, ObjectStoreExt, RetryConfig};
use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;

const FORMAT: u32 = 1;
const IDENTITY: &str = "store.json";
/// A folder may share its disk with Redis and the broker, so this much stays free, or a sixteenth if that is less.
const RESERVE: u64 = 2 * units::GIB;

#[derive(Clone)]
pub struct Objects {
    store: Arc<dyn ObjectStore>,
    folder: Option<Arc<PathBuf>>,
    name: Arc<OnceCell<String>>,
}

#[derive(Serialize, Deserialize)]
struct Identity {
    format: u32,
    name: String,
}

impl Objects {
    /// Fails only for a place that makes no sense. One that is out of order fails the jobs that need it.
    pub fn open(place: &str, namespace: &str) -> anyhow::Result<Self> {
        let open = || {
            if place.contains("://") {
                let (bucket, prefix) = bucket(place)?;
                return Ok((Arc::new(PrefixStore::new(bucket, prefix.join(namespace))) as Arc<dyn ObjectStore>, None));
            }
            if let Err(error) = DirBuilder::new().recursive(true).mode(0o700).create(place) {
                tracing::error!("can't make the file store {place}: {error}");
            }
            let folder = std::fs::canonicalize(place).or_else(|_| std::path::absolute(place))?;
            let prefix = Path::from_absolute_path(&folder)?.join(namespace);
            anyhow::Ok((
                Arc::new(PrefixStore::new(LocalFileSystem::new().with_fsync(true), prefix)),
                Some(Arc::new(folder)),
            ))
        };
        let (store, folder) = open().with_context(|| format!("--files {}", passwords::blanked(place)))?;
        Ok(Self { store, folder, name: Arc::default() })
    }

    /// The store's random name, which it gets here if it has none. A store of a newer format is refused.
    pub async fn claim(&self) -> Result<&String, Refusal> {
        let claim = async || match self.name_now().await? {
            Some(name) => Ok(name),
            None => {
                let identity = Identity { format: FORMAT, name: format!("{:016x}", fastrand::u64(..)) };
                self.store.put(&IDENTITY.into(), json::to_bytes(&identity).into()).await.map_err(refusal)?;
                Ok(identity.name)
            }
        };
        self.name.get_or_try_init(claim).await
    }

    pub async fn name_now(&self) -> Result<Option<String>, Refusal> {
        match self.get(&IDENTITY.into()).await?.map(|bytes| serde_json::from_slice(&bytes)) {
            None => Ok(None),
            Some(Ok(Identity { format: FORMAT, name })) => Ok(Some(name)),
            Some(_) => Err(Refusal::new(
                "store_failed",
                format!("the file store's {IDENTITY} is damaged, or of a newer fairq"),
            )),
        }
    }

    pub fn folder_of(user: &str) -> Path {
        BASE64_URL_SAFE_NO_PAD.encode(user).into()
    }

    pub async fn users(&self) -> Result<Vec<String>, Refusal> {
        let folders = self.store.list_with_delimiter(None).await.map_err(refusal)?.common_prefixes;
        let user = |folder: &Path| String::from_utf8(BASE64_URL_SAFE_NO_PAD.decode(folder.filename()?).ok()?).ok();
        Ok(folders.iter().filter_map(user).collect())
    }

    /// The names and sizes of the objects in a folder.
    pub fn list(&self, folder: &Path) -> impl Stream<Item = Result<(String, u64), Refusal>> + use<> {
        let listed = self.store.list(Some(folder));
        listed
            .map(|found| found.map(|it| (it.location.filename().unwrap_or_default().into(), it.size)).map_err(refusal))
    }

    pub async fn get(&self, path: &Path) -> Result<Option<Vec<u8>>, Refusal> {
        match async { self.store.get(path).await?.bytes().await }.await {
            Err(Error::NotFound { .. }) => Ok(None),
            read => read.map(|bytes| Some(bytes.into())).map_err(refusal),
        }
    }

    /// When this returns, the object would outlast a power cut.
    pub async fn put(&self, path: &Path, bytes: Vec<u8>) -> Result<(), Refusal> {
        self.store.put(path, bytes.into()).await.map(drop).map_err(refusal)
    }

    pub async fn delete(&self, paths: Vec<Path>) -> Result<(), Refusal> {
        let mut deleted = self.store.delete_stream(stream::iter(paths).map(Ok).boxed());
        while let Some(result) = deleted.next().await {
            match result {
                Ok(_) | Err(Error::NotFound { .. }) => {}
                Err(error) => return Err(refusal(error)),
            }
        }
        Ok(())
    }

    pub async fn check_room(&self) -> Result<(), Refusal> {
        let Some(folder) = self.folder.clone() else { return Ok(()) };
        let Ok(Ok(disk)) = tokio::task::spawn_blocking(move || rustix::fs::statvfs(&**folder)).await else {
            return Ok(());
        };
        let [free, size] = [disk.f_bavail, disk.f_blocks].map(|blocks| blocks.saturating_mul(disk.f_frsize));
        if free < RESERVE.min(size / 16) { Err(full()) } else { Ok(()) }
    }
}

/// Reads `s3://KEY:SECRET@BUCKET/PREFIX?endpoint=URL`. What it leaves out comes from the `AWS_` variables.
fn bucket(place: &str) -> anyhow::Result<(impl ObjectStore + use<>, Path)> {
    let url = url::Url::parse(place)?;
    ensure!(url.scheme() == "s3", "it is neither a folder nor like s3://BUCKET/PREFIX");
    let decoded = |text| percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned();
    // The sender repeats a request itself, and must hear soon that it has to.
    let retry = RetryConfig { max_retries: 2, retry_timeout: Duration::from_secs(10), ..RetryConfig::default() };
    let mut s3 = AmazonS3Builder::from_env().with_bucket_name(url.host_str().context("it names no bucket")?);
    s3 = s3.with_retry(retry).with_allow_http(true);
    if let Some(secret) = url.password() {
        s3 = s3.with_access_key_id(decoded(url.username())).with_secret_access_key(decoded(secret));
    }
    for (name, value) in url.query_pairs() {
        ensure!(
            !name.contains("secret") && !name.contains("token"),
            "give the key as in s3://KEY:SECRET@BUCKET, or in AWS_ variables"
        );
        let unknown = |_| anyhow!("{:?} is not a setting such as endpoint or region", text::excerpt(&name));
        s3 = s3.with_config(name.parse().map_err(unknown)?, value);
    }
    #[allow(deprecated, reason = "the connections to RabbitMQ and Redis use ring too, and one provider is enough")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    Ok((s3.build()?, Path::from_url_path(url.path())?))
}

fn full() -> Refusal {
    Refusal::new("store_full", "the file store's disk is full; an admin must make room")
}

/// Only what may pass by itself is worth a resend.
fn refusal(error: Error) -> Refusal {
    use io::ErrorKind::{NotADirectory, PermissionDenied, QuotaExceeded, ReadOnlyFilesystem, StorageFull};
    let mut causes = std::iter::successors(error.source(), |cause| (*cause).source());
    let code = match (&error, causes.find_map(|cause| cause.downcast_ref::<io::Error>()).map(io::Error::kind)) {
        (_, Some(StorageFull | QuotaExceeded)) => return full(),
        (_, Some(PermissionDenied | ReadOnlyFilesystem | NotADirectory)) => "store_failed",
        (Error::PermissionDenied { .. } | Error::Unauthenticated { .. } | Error::NotFound { .. }, _) => "store_failed",
        // S3's refusal of a listing has no kind of its own.
        _ if ["403 Forbidden", "404 Not Found"].iter().any(|status| error.to_string().contains(status)) => {
            "store_failed"
        }
        _ => "unavailable",
    };
    Refusal::new(code, format!("the file store failed: {}", text::shorten(&error.to_string(), 500)))
}
