//! Heavy work on a Ballista cluster.
