//! The order in which pixels are drawn, and where each feature map keeps those that are still needed.

use std::ops::Range;

use crate::kernels::Tap;

/// (y, x)
pub type Site = (usize, usize);

/// Each row starts `skew` steps after the one above, and a step draws one pixel of every row that is open.
#[derive(Clone, Copy)]
pub struct Order {
    pub height: usize,
    pub width: usize,
    pub skew: usize,
    /// The most columns by which an op runs ahead of the drawn pixel. The first pixel waits as many steps.
    pub lead: usize,
}

impl Order {
    pub fn steps(self) -> usize {
        (self.height - 1) * self.skew + self.width + self.lead
    }

    /// The rows in which `step` runs an op that is `lead` columns ahead.
    pub fn rows(self, step: usize, lead: usize) -> Range<usize> {
        let Some(time) = (step + lead).checked_sub(self.lead) else { return 0..0 };
        let end = self.height.min(time / self.skew + 1);
        (time + 1).saturating_sub(self.width).div_ceil(self.skew).min(end)..end
    }

    /// The rows in which `steps` run any op.
    pub fn open_rows(self, steps: Range<usize>) -> Range<usize> {
        self.rows(steps.start, 0).start..self.rows(steps.end - 1, self.lead).end
    }

    /// Of one of `rows(step, lead)`.
    #[inline(always)]
    pub fn site(self, step: usize, lead: usize, y: usize) -> Site {
        (y, step + lead - self.lead - y * self.skew)
    }

    /// The pixels that `step` draws.
    pub fn sites(self, step: usize) -> impl Iterator<Item = Site> {
        self.rows(step, 0).map(move |y| self.site(step, 0, y))
    }

    pub fn most_sites(self) -> usize {
        self.width.div_ceil(self.skew).min(self.height)
    }
}

/// One feature map of one image.
#[derive(Clone, Copy)]
pub struct Buffer {
    /// Its place in the state of an image, on a cache line.
    pub start: usize,
    pub width: usize,
    /// A power of two.
    pub rows: usize,
    pub columns: usize,
    pub layout: Layout,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Layout {
    /// A ring of recent rows, between padding that stays zero. Rows above the image wrap to slots that are still zero.
    /// Features that are only read in the step that writes them have one column.
    Rows { left: usize },
    /// A ring of `columns` recent wavefronts, a power of two, and then a place that stays zero. The rows of a wide image
    /// would leave the cache long before they are read.
    Wavefronts { skew: usize, image_width: usize },
}

impl Buffer {
    pub fn places(&self) -> usize {
        self.rows * self.columns + usize::from(matches!(self.layout, Layout::Wavefronts { .. }))
    }

    pub fn end(&self) -> usize {
        self.start + (self.places() * self.width).next_multiple_of(16)
    }

    #[inline(always)]
    pub fn place(&self, (y, x): Site, tap: Tap) -> usize {
        let y = y.wrapping_add_signed(tap.dy as isize);
        let x = x.wrapping_add_signed(tap.dx as isize);
        let row = y & (self.rows - 1);
        match self.layout {
            Layout::Rows { left } => row * self.columns + x.wrapping_add(left).min(self.columns - 1),
            Layout::Wavefronts { image_width, .. } if x >= image_width || (y as isize) < 0 => self.rows * self.columns,
            Layout::Wavefronts { skew, .. } => ((x + y * skew) & (self.columns - 1)) * self.rows + row,
        }
    }
}
