//! Connections that are kept between queries.

use std::ops::{Deref, DerefMut};

use parking_lot::Mutex;

use super::wire::Connection;

#[derive(Default)]
pub struct Pool(Mutex<Vec<Connection>>);

/// Goes back to its pool, unless its last query failed or was left unfinished.
pub struct Lease<'a> {
    pool: &'a Pool,
    connection: Option<Connection>,
}

impl Pool {
    pub fn new(connections: Vec<Connection>) -> Self {
        Self(Mutex::new(connections))
    }

    pub fn take(&self) -> Option<Lease<'_>> {
        let connection = self.0.lock().pop()?;
        Some(self.adopt(connection))
    }

    pub fn adopt(&self, connection: Connection) -> Lease<'_> {
        Lease { pool: self, connection: Some(connection) }
    }
}

impl Deref for Lease<'_> {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        self.connection.as_ref().expect("it is only taken on drop")
    }
}

impl DerefMut for Lease<'_> {
    fn deref_mut(&mut self) -> &mut Connection {
        self.connection.as_mut().expect("it is only taken on drop")
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        self.pool.0.lock().extend(self.connection.take().filter(Connection::is_ready));
    }
}
