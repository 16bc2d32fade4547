//! Finding the dictionaries of an array, and the values of each that are in use.

use std::iter::zip;

use arrow_array::{Array, ArrayRef};
use arrow_data::ArrayData;
use arrow_schema::DataType;

use super::selection::{Row, Selection};

/// Whether `data_type` is a dictionary or has one at any depth.
pub fn contains_dictionary(data_type: &DataType) -> bool {
    match data_type {
        DataType::Dictionary(..) => true,
        DataType::List(child)
        | DataType::LargeList(child)
        | DataType::ListView(child)
        | DataType::LargeListView(child)
        | DataType::FixedSizeList(child, _)
        | DataType::Map(child, _)
        | DataType::RunEndEncoded(_, child) => contains_dictionary(child.data_type()),
        DataType::Struct(fields) => {
            fields.iter().any(|field| contains_dictionary(field.data_type()))
        }
        DataType::Union(fields, _) => {
            fields.iter().any(|(_, field)| contains_dictionary(field.data_type()))
        }
        _ => false,
    }
}

/// The values of the outermost dictionaries in `data`.
pub(super) fn find_dictionaries(data: &ArrayData) -> Vec<&ArrayData> {
    match data.data_type() {
        DataType::Dictionary(..) => data.child_data().iter().collect(),
        _ => data.child_data().iter().flat_map(find_dictionaries).collect(),
    }
}

/// Whether a key means the same in two arrays of one type, at every depth.
pub(super) fn has_equal_dictionaries(left: &ArrayRef, right: &ArrayRef) -> bool {
    !contains_dictionary(left.data_type())
        || zip(find_dictionaries(&left.to_data()), find_dictionaries(&right.to_data()))
            .all(|(left, right)| left.ptr_eq(right) || left == right)
}

/// The state of one dictionary while the arrays that share it are compacted.
pub(super) struct Dictionary {
    pub(super) is_used: Vec<bool>,
    /// Whether a key is a placeholder that cannot be null, and so needs a value to refer to.
    pub(super) needs_value: bool,
    /// The values in use, and the new key for each old one.
    pub(super) compacted: Option<(ArrayData, Vec<usize>)>,
}

impl Dictionary {
    /// An ordered dictionary declares categories, which are part of the value even if no row has them.
    pub(super) fn new(len: usize, is_ordered: bool) -> Self {
        Self { is_used: vec![is_ordered; len], needs_value: false, compacted: None }
    }

    /// The values in use, in their order, and the new key for each old one.
    pub(super) fn select_used(&self) -> (Selection, Vec<usize>) {
        let mut selection = Selection::default();
        let mut new_keys = Vec::with_capacity(self.is_used.len());
        for (index, &is_used) in self.is_used.iter().enumerate() {
            new_keys.push(selection.len());
            selection.push(Some(Row { source: 0, index }), usize::from(is_used));
        }
        selection.push(None, usize::from(self.needs_value && selection.len() == 0));
        (selection, new_keys)
    }
}
