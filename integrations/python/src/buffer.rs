//! Python's buffer protocol, in both directions.
#![allow(unsafe_code, reason = "the protocol deals in raw pointers")]

use std::ffi::c_int;

use blockyard::{Block, Bytes, Source, TypeDescription};
use pyo3::buffer::PyUntypedBuffer;
use pyo3::exceptions::PyBufferError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

/// A block's bytes, read-only. Whatever is made from them refers to this, and so keeps them in place.
#[pyclass(frozen, module = "blockyard._native")]
pub struct View(Block);

impl From<Bytes> for View {
    fn from(bytes: Bytes) -> Self {
        Self(Block::new(bytes, TypeDescription::default(), Source::Computed))
    }
}

#[pymethods]
impl View {
    unsafe fn __getbuffer__(
        slf: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let bytes = &*slf.get().0;
        let (start, len) = (bytes.as_ptr().cast_mut().cast(), bytes.len() as ffi::Py_ssize_t);
        // SAFETY: Python gives a buffer to fill. That takes a reference to `slf`, whose bytes never move,
        // and it refuses a request for a writable one.
        match unsafe { ffi::PyBuffer_FillInfo(view, slf.as_ptr(), start, len, 1, flags) } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(slf.py())),
        }
    }
}

/// A block as the Python half takes it: its type description, and its bytes.
pub type Described = (Py<PyBytes>, View);

pub fn described(py: Python<'_>, block: Block) -> Described {
    (PyBytes::new(py, block.type_description().as_bytes()).unbind(), View(block))
}

/// The caller's buffers, which together are a block.
pub struct Parts(Vec<PyUntypedBuffer>);

impl<'py> FromPyObject<'_, 'py> for Parts {
    type Error = PyErr;

    fn extract(parts: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let contiguous = |part: PyResult<Bound<'py, PyAny>>| {
            let buffer = Some(PyUntypedBuffer::get(&part?)?).filter(|it| it.is_c_contiguous());
            buffer.ok_or_else(|| PyBufferError::new_err("a part is not contiguous"))
        };
        parts.try_iter()?.map(contiguous).collect::<PyResult<_>>().map(Self)
    }
}

impl Parts {
    /// Another thread may write to them meanwhile, so they are only ever copied.
    pub fn slices(&self) -> Vec<&[u8]> {
        let filled = self.0.iter().filter(|buffer| buffer.len_bytes() > 0);
        // SAFETY: each buffer is contiguous, and stays where it is for as long as it is held.
        filled
            .map(|it| unsafe { std::slice::from_raw_parts(it.buf_ptr().cast(), it.len_bytes()) })
            .collect()
    }
}
