"""The limits that a writer and a reader must agree on, so that whatever was saved can be read."""

MAX_NAME_BYTES = 200
MAX_PATH_BYTES = 1024
MAX_STEP = 10**12 - 1
MAX_REPEAT = 10**4 - 1
MAX_ATTEMPT = 10**6 - 1
MAX_TAGS = 64
MAX_METRICS = 1000
MAX_RANKS = 1 << 20
MAX_DEPTH = 100
# The entries of all of a state's dicts, lists and sets together.
MAX_KEYS = 10**7
MAX_CHUNK = 4 << 20
# For a shard's tree, and for its list of pieces.
MAX_TREE_BYTES = 256 << 20
MAX_RECORD_BYTES = 512 << 20
MAX_METADATA_BYTES = 64 << 10
MAX_METADATA_DEPTH = 32
# For a mark's reason, and for the error that ended a job.
MAX_NOTE_LENGTH = 1000
# A job remembers which checkpoint has answered each of its last requests to save.
MAX_ANSWERS = 128
# For one shard: the tensors that have NaN or Inf by design, and the samples of replicas.
MAX_TOLERATED = 1024
MAX_SAMPLES = 256
MAX_SAMPLE_LENGTH = 250
