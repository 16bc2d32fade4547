//! The native half of the Python package. It moves bytes; the Python half gives them their types.

mod buffer;
mod calls;
mod shuffle;
mod stand_ins;
mod store;
mod tables;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    use std::ffi::OsString;

    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::buffer::View;
    #[pymodule_export]
    use crate::shuffle::{Pieces, Shuffle};
    #[pymodule_export]
    use crate::store::{Options, Store, Turn};
    #[pymodule_export]
    use crate::tables::encode_columns;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pyfunction]
    fn run_command(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
        py.detach(|| blockyard_cli::run(arguments))
    }
}
