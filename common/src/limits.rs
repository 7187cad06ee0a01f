//! Every limit on what users send. `docs/reference.md` states them.

const KIB: usize = 1024;
const MIB: usize = 1024 * KIB;

pub const MESSAGE_BYTES: usize = 4 * MIB;
pub const RESULT_BYTES: usize = MIB;
/// Well under the 128 levels at which common JSON readers give up, since answers wrap the value.
pub const JSON_DEPTH: usize = 64;
pub const JOBS_IN_LIST: usize = 10_000;
/// Linux refuses a longer argument or environment string.
pub const ARGUMENT_BYTES: usize = 128 * KIB - 1;
/// A larger input reaches a command as a file.
pub const INLINE_INPUT_BYTES: usize = 64 * KIB;
/// The longest name or key of a job.
pub const LABEL_BYTES: usize = 255;
/// The longest name of a user, worker, queue, group, function or resource.
pub const NAME_BYTES: usize = 128;
/// Indices stay exact in clients that read every JSON number as a double.
pub const INDEX: u64 = (1 << 53) - 1;
/// Separate ranges in one `array` or `tasks`.
pub const RANGES: usize = 10_000;
/// Separate ranges of cancelled tasks in one job.
pub const CANCELLED_RANGES: usize = 100_000;
/// The hosts, labels and resources that one job names, counted for each unlike member.
pub const CONSTRAINTS: usize = 100_000;
/// The ledger's Lua counts exactly up to 14 digits.
pub const SIZE: u64 = 64 << 40;
pub const COUNT: u64 = 1_000_000_000_000;
pub const CPUS: u64 = 1_000_000;
pub const GPUS: u64 = 1024;
pub const DURATION_MS: u64 = 10 * 366 * 86_400_000;
/// The highest `retries`, and the highest `max_lost`.
pub const RETRIES: u64 = 100;
/// The tags of one job, and the bytes of all their names and values. Every list of jobs has them.
pub const TAGS: usize = 32;
pub const TAG_BYTES: usize = 8 * KIB;
/// The highest `batch`. No run has more tasks.
pub const BATCH: u64 = 1000;
pub const REQUEUES: u64 = 10_000;
pub const DEPENDENCIES: usize = 10_000;
/// A job shows this many of those that it comes after.
pub const DEPENDENCIES_SHOWN: usize = 64;
/// The unfinished arrays that `each` joins to one another. One task's end may reach them all in one turn.
pub const PAIRED_JOBS: usize = 50;
/// One user's schedules, and the text of their jobs: for one, and for all.
pub const SCHEDULES: usize = 10_000;
pub const SCHEDULE_BYTES: usize = 256 * KIB;
pub const ALL_SCHEDULES_BYTES: usize = 64 * MIB;
pub const FIRINGS_PER_MINUTE: usize = 6000;
pub const JOBS_IN_SCHEDULE: usize = 100;
/// The reservations of a cluster, and the cards of one.
pub const RESERVATIONS: usize = 1000;
pub const RESERVED_CARDS: u64 = 10_000;
pub const GANG_TASKS: u64 = 1024;
/// The named resources of a gang's members, added up. Each member books its own.
pub const GANG_RESOURCES: usize = 100_000;
/// What one message may make the leader copy for each of its jobs or hosts, added up.
pub const COPIED_BYTES: usize = 64 * MIB;
/// What is kept of a refused submission.
pub const REJECTED_BYTES: usize = 16 * KIB;
pub const PAGE_ITEMS: u64 = 10_000;
/// Leaves room in a message for the one item that may cross it.
pub const PAGE_BYTES: usize = 2 * MIB;
/// The most output in one `logs` answer, which holds it twice: as text, up to six times as long, and as
/// base64.
pub const LOG_CHUNK_BYTES: u64 = 512 * 1024;
/// How much of each stream's end is stored with a task's result.
pub const TAIL_BYTES: usize = 2 * KIB;

/// A broker account whose login starts with this may be only the worker that the rest names.
pub const HOST_ACCOUNT_PREFIX: &str = "host.";

/// The most that one blob of the file store holds.
pub const BLOB_BYTES: usize = MIB;
/// The files, links and folders of one tree, and the blobs that its manifest may take.
pub const TREE_ENTRIES: usize = 200_000;
/// A manifest names this many of the paths that ignore files kept out.
pub const LEFT_OUT_PATHS: usize = 1000;
pub const MANIFEST_PARTS: usize = 64;
/// What one user may have in the store: blobs, and the trees that tasks have left.
pub const STORED_OBJECTS: usize = 2_000_000;
/// The digests in one `missing`.
pub const DIGESTS_ASKED: usize = 10_000;
/// The patterns of `collect`, and the folders of `inputs`.
pub const FILE_LISTS: usize = 100;
/// The tasks whose files one task's `inputs` may bring.
pub const INPUT_TREES: usize = 20_000;
/// One user's secrets, and their values: for one, and for all.
pub const SECRETS: usize = 100;
pub const SECRET_BYTES: usize = 32 * KIB;
pub const ALL_SECRETS_BYTES: usize = 128 * KIB;

/// What each end of a stream holds in each direction, and what one frame carries.
pub const STREAM_WINDOW: usize = MIB;
pub const FRAME_BYTES: usize = 256 * KIB;
/// The streams that are open at once.
pub const STREAMS_OF_A_JOB: usize = 256;
pub const STREAMS_OF_A_USER: usize = 1024;
/// One task's `ports`, and its connections to `FAIRQ_SOCKET`.
pub const PORTS: usize = 16;
pub const TASK_CONNECTIONS: usize = 256;
