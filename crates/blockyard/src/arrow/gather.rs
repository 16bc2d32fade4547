//! Building one array from selected rows of others. The result holds no bytes but those of its values,
//! and its layout does not depend on that of the sources.

use std::iter::zip;
use std::slice;

use arrow_array::cast::AsArray;
use arrow_array::types::{
    ArrowDictionaryKeyType, BinaryType, BinaryViewType, LargeBinaryType, LargeUtf8Type,
    RunEndIndexType, StringViewType, Utf8Type,
};
use arrow_array::{
    Array, ArrayRef, OffsetSizeTrait, PrimitiveArray, downcast_integer, downcast_run_end_index,
};
use arrow_buffer::{ArrowNativeType, Buffer, NullBuffer};
use arrow_cmp::{DynComparator, make_comparator};
use arrow_data::ArrayData;
use arrow_schema::{ArrowError, DataType, Field, SortOptions, UnionFields, UnionMode};

use super::dictionary::Dictionary;
use super::flat::{
    gather_booleans, gather_bytes, gather_fixed_width, gather_nulls, gather_offsets, gather_views,
    to_offset,
};
use super::selection::{Row, Segment, Selection};

type Result<T> = std::result::Result<T, ArrowError>;
/// The buffers and the children of an array.
type Layout = (Vec<Buffer>, Vec<ArrayData>);

/// Gathers arrays of one field from sources that all have equal dictionaries.
#[derive(Default)]
pub(super) struct Gatherer {
    /// In the order in which a walk of the field meets them.
    dictionaries: Vec<Dictionary>,
    next_dictionary: usize,
    is_marking: bool,
}

fn map_sources(sources: &[ArrayRef], get_child: impl Fn(&ArrayRef) -> &ArrayRef) -> Vec<ArrayRef> {
    sources.iter().map(get_child).cloned().collect()
}

impl Gatherer {
    /// Marks the dictionary values that `sources` use. Arrays that are concatenated afterwards share
    /// dictionaries of all marked values.
    pub(super) fn mark_used(&mut self, field: &Field, sources: &[ArrayRef]) -> Result<()> {
        self.is_marking = true;
        let marked = self.concatenate(field, sources);
        self.is_marking = false;
        marked.map(drop)
    }

    /// All rows of `sources`, of which there is at least one.
    pub(super) fn concatenate(&mut self, field: &Field, sources: &[ArrayRef]) -> Result<ArrayData> {
        let mut selection = Selection::default();
        for (source, array) in sources.iter().enumerate() {
            selection.push(Some(Row { source, index: 0 }), array.len());
        }
        self.next_dictionary = 0;
        self.gather(field, sources, &selection)
    }

    fn gather(
        &mut self,
        field: &Field,
        sources: &[ArrayRef],
        selection: &Selection,
    ) -> Result<ArrayData> {
        let data_type = field.data_type();
        let nulls = match data_type {
            DataType::Null | DataType::Union(..) | DataType::RunEndEncoded(..) => None,
            _ => gather_nulls(field, sources, selection),
        };
        let width = match data_type {
            DataType::FixedSizeBinary(width) => Some(width.as_usize()),
            _ => data_type.primitive_width(),
        };
        let (buffers, children) = if let Some(width) = width {
            (vec![gather_fixed_width(sources, selection, nulls.as_ref(), width)], Vec::new())
        } else {
            let valid = &selection.mask(nulls.as_ref());
            let nulls = nulls.as_ref();
            // Building these again would validate every string.
            match (data_type, valid.as_contiguous()) {
                (DataType::Utf8View, _) => {
                    return Ok(gather_views::<StringViewType>(sources, valid, nulls));
                }
                (DataType::BinaryView, _) => {
                    return Ok(gather_views::<BinaryViewType>(sources, valid, nulls));
                }
                (DataType::Utf8 | DataType::LargeUtf8, Some(row)) => {
                    return Ok(sources[row.source].slice(row.index, valid.len()).into_data());
                }
                _ => self.gather_layout(field, sources, valid, nulls)?,
            }
        };
        let builder = ArrayData::builder(data_type.clone()).len(selection.len()).nulls(nulls);
        builder.buffers(buffers).child_data(children).align_buffers(true).build()
    }

    /// `selection` has placeholders for the null rows.
    fn gather_layout(
        &mut self,
        field: &Field,
        sources: &[ArrayRef],
        selection: &Selection,
        nulls: Option<&NullBuffer>,
    ) -> Result<Layout> {
        macro_rules! gather_dictionary {
            ($key:ty, $values:expr) => {
                self.gather_dictionary::<$key>(field, $values, sources, selection, nulls)
            };
        }
        macro_rules! gather_runs {
            ($run_end:ty, $values:expr) => {
                self.gather_runs::<$run_end>($values, sources, selection)
            };
        }
        let unsupported = || ArrowError::NotYetImplemented(format!("type {}", field.data_type()));
        let without_children = |buffers| (buffers, Vec::new());
        match field.data_type() {
            DataType::Null => Ok(Layout::default()),
            DataType::Boolean => Ok(without_children(vec![gather_booleans(sources, selection)])),
            DataType::Utf8 => gather_bytes::<Utf8Type>(sources, selection).map(without_children),
            DataType::Binary => {
                gather_bytes::<BinaryType>(sources, selection).map(without_children)
            }
            DataType::LargeUtf8 => {
                gather_bytes::<LargeUtf8Type>(sources, selection).map(without_children)
            }
            DataType::LargeBinary => {
                gather_bytes::<LargeBinaryType>(sources, selection).map(without_children)
            }
            DataType::List(item) => self.gather_list::<i32>(item, sources, selection),
            DataType::LargeList(item) => self.gather_list::<i64>(item, sources, selection),
            DataType::ListView(item) => self.gather_list_view::<i32>(item, sources, selection),
            DataType::LargeListView(item) => self.gather_list_view::<i64>(item, sources, selection),
            DataType::Map(entry, _) => {
                let lists = sources.iter().map(|source| {
                    let map = source.as_map();
                    (map.value_offsets(), std::sync::Arc::new(map.entries().clone()) as ArrayRef)
                });
                self.gather_items(entry, lists, selection)
            }
            DataType::FixedSizeList(item, size) => {
                let items = map_sources(sources, |source| source.as_fixed_size_list().values());
                Ok((
                    Vec::new(),
                    vec![self.gather(item, &items, &selection.scale(size.as_usize()))?],
                ))
            }
            DataType::Struct(fields) => {
                let children = fields.iter().enumerate().map(|(index, child)| {
                    let columns = map_sources(sources, |source| source.as_struct().column(index));
                    self.gather(child, &columns, selection)
                });
                Ok((Vec::new(), children.collect::<Result<_>>()?))
            }
            DataType::Union(fields, mode) => self.gather_union(fields, *mode, sources, selection),
            DataType::Dictionary(key, values) => downcast_integer! {
                key.as_ref() => (gather_dictionary, values),
                _ => Err(unsupported()),
            },
            DataType::RunEndEncoded(run_end, values) => downcast_run_end_index! {
                run_end.data_type() => (gather_runs, values),
                _ => Err(unsupported()),
            },
            _ => Err(unsupported()),
        }
    }

    fn gather_list<O: OffsetSizeTrait>(
        &mut self,
        item: &Field,
        sources: &[ArrayRef],
        selection: &Selection,
    ) -> Result<Layout> {
        let lists = sources.iter().map(|source| source.as_list::<O>());
        let lists = lists.map(|list| (list.value_offsets(), list.values().clone()));
        self.gather_items(item, lists, selection)
    }

    /// `lists` has the offsets and the items of each source.
    fn gather_items<'a, O: OffsetSizeTrait>(
        &mut self,
        item: &Field,
        lists: impl Iterator<Item = (&'a [O], ArrayRef)>,
        selection: &Selection,
    ) -> Result<Layout> {
        let (offsets, items): (Vec<_>, Vec<_>) = lists.unzip();
        let (offsets, item_selection) = gather_offsets(&offsets, selection)?;
        Ok((vec![offsets], vec![self.gather(item, &items, &item_selection)?]))
    }

    fn gather_list_view<O: OffsetSizeTrait>(
        &mut self,
        item: &Field,
        sources: &[ArrayRef],
        selection: &Selection,
    ) -> Result<Layout> {
        let items = map_sources(sources, |source| source.as_list_view::<O>().values());
        // Slices of one array have the same items, and their rows can share them.
        let mut item_sources = Vec::from_iter(0..items.len());
        for source in 1..items.len() {
            if items[source].to_data().ptr_eq(&items[source - 1].to_data()) {
                item_sources[source] = item_sources[source - 1];
            }
        }
        let lists = Vec::from_iter(selection.iter_rows().map(|row| {
            let Some(Row { source, index }) = row else { return Segment { start: None, len: 0 } };
            let array = sources[source].as_list_view::<O>();
            let start =
                Row { source: item_sources[source], index: array.value_offset(index).as_usize() };
            Segment { start: Some(start), len: array.value_size(index).as_usize() }
        }));
        let (offsets, item_selection) = lay_out_lists(&lists);
        to_offset::<O>(item_selection.len())?;
        let offsets = offsets.into_iter().map(O::usize_as).collect();
        let sizes = lists.iter().map(|list| O::usize_as(list.len)).collect();
        let buffers = vec![Buffer::from_vec::<O>(offsets), Buffer::from_vec::<O>(sizes)];
        Ok((buffers, vec![self.gather(item, &items, &item_selection)?]))
    }

    fn gather_union(
        &mut self,
        fields: &UnionFields,
        mode: UnionMode,
        sources: &[ArrayRef],
        selection: &Selection,
    ) -> Result<Layout> {
        let first_type_id = fields.iter().next().map_or(0, |(type_id, _)| type_id);
        let mut child_selections = vec![Selection::default(); fields.len()];
        let mut type_ids = Vec::with_capacity(selection.len());
        let mut offsets = Vec::<i32>::new();
        for row in selection.iter_rows() {
            let union = |row: Row| sources[row.source].as_union();
            let type_id = row.map_or(first_type_id, |row| union(row).type_id(row.index));
            let child_row = row.map(|row| row.with_index(union(row).value_offset(row.index)));
            type_ids.push(type_id);
            for ((child_type_id, _), child) in zip(fields.iter(), &mut child_selections) {
                match mode {
                    UnionMode::Sparse => {
                        child.push(child_row.filter(|_| child_type_id == type_id), 1)
                    }
                    UnionMode::Dense if child_type_id == type_id => {
                        offsets.push(to_offset(child.len())?);
                        child.push(child_row, 1);
                    }
                    UnionMode::Dense => {}
                }
            }
        }
        let mut buffers = vec![Buffer::from_vec(type_ids)];
        buffers.extend((mode == UnionMode::Dense).then(|| Buffer::from_vec(offsets)));
        let children =
            zip(fields.iter(), &child_selections).map(|((type_id, child), selection)| {
                let arrays = map_sources(sources, |source| source.as_union().child(type_id));
                self.gather(child, &arrays, selection)
            });
        Ok((buffers, children.collect::<Result<_>>()?))
    }

    /// Adjacent runs of one value are merged, since a chunk boundary splits a run.
    fn gather_runs<R: RunEndIndexType>(
        &mut self,
        value_field: &Field,
        sources: &[ArrayRef],
        selection: &Selection,
    ) -> Result<Layout> {
        to_offset::<R::Native>(selection.len())?;
        let values = map_sources(sources, |source| source.as_run::<R>().values());
        let mut comparator = RowComparator { sources: &values, cached: None };
        let mut value_selection = Selection::default();
        let mut run_ends = Vec::<R::Native>::new();
        let mut previous = None;
        let mut push_run = |value: Option<Row>, len: usize| -> Result<()> {
            let end = run_ends.last().map_or(0, |end| end.as_usize()) + len;
            match previous.zip(value) {
                Some((left, right)) if comparator.is_equal(left, right)? => drop(run_ends.pop()),
                _ => value_selection.push(value, 1),
            }
            run_ends.push(R::Native::usize_as(end));
            previous = value;
            Ok(())
        };
        for &Segment { start, len } in selection.segments() {
            let Some(row) = start else {
                push_run(None, len)?;
                continue;
            };
            let runs = sources[row.source].as_run::<R>().run_ends().slice(row.index, len);
            let mut run_start = 0;
            for (index, end) in zip(runs.get_start_physical_index().., runs.sliced_values()) {
                push_run(Some(row.with_index(index)), end.as_usize() - run_start)?;
                run_start = end.as_usize();
            }
        }
        let run_ends = PrimitiveArray::<R>::new(run_ends.into(), None).into_data();
        Ok((Vec::new(), vec![run_ends, self.gather(value_field, &values, &value_selection)?]))
    }

    fn gather_dictionary<K: ArrowDictionaryKeyType>(
        &mut self,
        field: &Field,
        value_type: &DataType,
        sources: &[ArrayRef],
        selection: &Selection,
        nulls: Option<&NullBuffer>,
    ) -> Result<Layout> {
        let values = sources[0].as_dictionary::<K>().values();
        let is_ordered = field.dict_is_ordered() == Some(true);
        if self.next_dictionary == self.dictionaries.len() {
            self.dictionaries.push(Dictionary::new(values.len(), is_ordered));
        }
        let dictionary = &mut self.dictionaries[self.next_dictionary];
        self.next_dictionary += 1;

        let keys = sources.iter().map(|source| &source.as_dictionary::<K>().keys().values()[..]);
        let keys = Vec::from_iter(keys);
        let get_keys = |row: Row, len| keys[row.source][row.index..][..len].iter();
        let mut position = 0;
        for &Segment { start, len } in selection.segments() {
            match start {
                Some(_) if is_ordered => {}
                Some(row) => {
                    get_keys(row, len).for_each(|key| dictionary.is_used[key.as_usize()] = true);
                }
                None => {
                    dictionary.needs_value |=
                        nulls.is_none_or(|nulls| nulls.slice(position, len).null_count() < len);
                }
            }
            position += len;
        }

        let value_field = Field::new("", value_type.clone(), true);
        if self.is_marking {
            // The result is discarded, and only has to be valid.
            let keys = vec![K::Native::default(); selection.len()];
            return Ok((vec![Buffer::from_vec(keys)], vec![ArrayData::new_null(value_type, 1)]));
        }
        let (values, new_keys) = match &mut dictionary.compacted {
            Some(compacted) => compacted,
            None => {
                let (used, new_keys) = dictionary.select_used();
                let values =
                    Self::default().gather(&value_field, slice::from_ref(values), &used)?;
                dictionary.compacted.insert((values, new_keys))
            }
        };
        if values.len() == new_keys.len() {
            let keys = gather_fixed_width(sources, selection, None, size_of::<K::Native>());
            return Ok((vec![keys], vec![values.clone()]));
        }
        let mut keys = Vec::with_capacity(selection.len());
        for &Segment { start, len } in selection.segments() {
            match start {
                Some(row) => keys.extend(
                    get_keys(row, len).map(|key| K::Native::usize_as(new_keys[key.as_usize()])),
                ),
                None => keys.resize(keys.len() + len, K::Native::default()),
            }
        }
        Ok((vec![Buffer::from_vec(keys)], vec![values.clone()]))
    }
}

/// The offset of each list of a list view array, and the selection of the items. Each list gets items of
/// its own, in order, unless the lists overlap so much that this would add more than half.
fn lay_out_lists(lists: &[Segment]) -> (Vec<usize>, Selection) {
    let occupied = lists.iter().enumerate().filter(|(_, list)| list.len > 0);
    let mut sorted =
        Vec::from_iter(occupied.filter_map(|(position, list)| Some((list.start?, position))));
    sorted.sort_unstable();
    let mut offsets = vec![0; lists.len()];
    let mut shared = Selection::default();
    let mut end = Row { source: 0, index: 0 };
    for (start, position) in sorted {
        let len = lists[position].len;
        let overlap =
            if start.source == end.source { end.index.saturating_sub(start.index) } else { 0 };
        offsets[position] = shared.len() - overlap;
        shared.push(Some(start.advance(overlap)), len.saturating_sub(overlap));
        end = start.advance(len.max(overlap));
    }
    if lists.iter().map(|list| list.len).sum::<usize>() > shared.len() + shared.len() / 2 {
        return (offsets, shared);
    }
    let mut separate = Selection::default();
    for (offset, list) in zip(&mut offsets, lists) {
        *offset = separate.len();
        separate.push(list.start, list.len);
    }
    (offsets, separate)
}

/// Compares rows of source arrays. Floats are equal only if their bits are.
struct RowComparator<'a> {
    sources: &'a [ArrayRef],
    cached: Option<([usize; 2], DynComparator)>,
}

impl RowComparator<'_> {
    fn is_equal(&mut self, left: Row, right: Row) -> Result<bool> {
        let pair = [left.source, right.source];
        let compare = match self.cached.take() {
            Some((cached_pair, compare)) if cached_pair == pair => compare,
            _ => {
                let [left, right] = pair.map(|source| &self.sources[source]);
                make_comparator(left, right, SortOptions::default())?
            }
        };
        let is_equal = compare(left.index, right.index).is_eq();
        self.cached = Some((pair, compare));
        Ok(is_equal)
    }
}
