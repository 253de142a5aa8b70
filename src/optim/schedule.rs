//! Learning-rate schedules over the share of the budget spent, so that each fits steps, epochs or minutes alike.

#[derive(Clone, Copy)]
pub struct Progress {
    /// Steps done before this one.
    pub step: u64,
    /// In [0, 1).
    pub spent: f64,
}

#[derive(Clone, Copy)]
pub enum Schedule {
    Constant,
    /// Rises over `warm_up` steps or a tenth of the budget, whichever ends first; then holds; then falls to zero
    /// over the last `decay` of the budget.
    Trapezoid {
        warm_up: u64,
        decay: f64,
    },
    /// Halves between each two of this many equal periods.
    Halving {
        periods: u32,
    },
}

impl Schedule {
    pub fn factor(self, Progress { step, spent }: Progress) -> f64 {
        match self {
            Self::Constant => 1.0,
            Self::Trapezoid { warm_up, decay } => {
                let rising = ((step + 1) as f64 / warm_up as f64).max(10.0 * spent);
                rising.min((1.0 - spent) / decay).clamp(0.0, 1.0)
            }
            Self::Halving { periods } => 0.5f64.powf((spent * f64::from(periods)).floor()),
        }
    }
}
