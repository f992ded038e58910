//! Tells a host that has gone silent from a short outage, and from a rank that is merely not reading.
//!
//! A host is silent once a packet has gone unanswered that left a whole time-out after the first unanswered
//! one. Time alone proves nothing, since the kernel may not have tried since the link came back.
//!
//! `TCP_USER_TIMEOUT` cannot judge that: it also ends a connection whose window stays shut, as a computing
//! rank's does. So keep-alive judges idle connections, and a [`Liveness`] those with data outstanding.

use std::io;
use std::os::fd::AsRawFd;
use std::time::Duration;

use socket2::{Socket, TcpKeepalive};

/// A link that is back may lose packets for this long, until the next ARP request.
pub(super) const RECOVERY: Duration = Duration::from_secs(1);
/// How long the last packet has for its answer.
const ROUND_TRIP: Duration = Duration::from_secs(1);

/// The kernel's own range for the pause before it sends again.
const SHORTEST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(120);
/// Lowers the longest pause, from Linux 6.15.
const TCP_RTO_MAX_MS: libc::c_int = 44;
/// Near the most that `TCP_USER_TIMEOUT` takes.
const FOR_EVER: Duration = Duration::from_secs(20 * 24 * 3600);

/// `net.ipv4.tcp_retries2`: after how many unanswered packets the kernel gives up.
pub fn kernel_retries() -> u32 {
    let text = std::fs::read_to_string("/proc/sys/net/ipv4/tcp_retries2").unwrap_or_default();
    text.trim().parse().unwrap_or(15)
}

/// How sockets are set up and judged, for one time-out.
#[derive(Clone, Copy, Debug)]
pub struct Health {
    timeout: Duration,
    /// Before the first keep-alive probe, and between two.
    period: Duration,
    longest_pause: Duration,
    /// Whether the kernel would give up too soon, and is told not to. Its keep-alive then ends nothing either.
    overrules_kernel: bool,
}

impl Health {
    pub fn new(timeout: Duration, kernel_retries: u32) -> Self {
        // Unanswered probes use up the retries of a send that finds no route, so a long wait has fewer.
        let parts = if timeout > LONGEST_PAUSE { 4 } else { 8 };
        let period = Duration::from_secs(timeout.as_secs().div_ceil(parts));
        // The kernel counts tries, so the shorter its pauses, the sooner it gives up.
        let lasts = |longest: Duration| {
            let pauses = (0..kernel_retries).map(|tries| longest.min(SHORTEST_PAUSE * (1 << tries.min(10))));
            pauses.sum::<Duration>() >= timeout + RECOVERY + longest * 2
        };
        let pauses = (0..7).map(|doublings| LONGEST_PAUSE.min(period * (1 << doublings)));
        let enough = pauses.into_iter().find(|&pause| lasts(pause));
        Self {
            timeout,
            period,
            longest_pause: enough.unwrap_or(LONGEST_PAUSE),
            overrules_kernel: enough.is_none(),
        }
    }

    pub fn configure(&self, socket: &Socket) -> io::Result<()> {
        let probes = (self.timeout + RECOVERY).as_secs().div_ceil(self.period.as_secs()) as u32 + 1;
        socket.set_tcp_keepalive(
            &TcpKeepalive::new().with_time(self.period).with_interval(self.period).with_retries(probes),
        )?;
        if self.overrules_kernel {
            socket.set_tcp_user_timeout(Some(FOR_EVER))?;
        }
        let pause = self.longest_pause.as_millis() as libc::c_int;
        // SAFETY: it reads one integer. An older kernel refuses, and only takes longer to show a cut.
        unsafe {
            let len = size_of_val(&pause) as libc::socklen_t;
            libc::setsockopt(
                socket.as_raw_fd(),
                libc::IPPROTO_TCP,
                TCP_RTO_MAX_MS,
                (&raw const pause).cast(),
                len,
            )
        };
        socket.set_tcp_nodelay(true)
    }

    /// To be asked about twice a second. `has_written` is whether anything was written since the last time.
    pub fn is_silent(
        &self,
        liveness: &mut Liveness,
        socket: &Socket,
        has_written: bool,
        now: Duration,
    ) -> bool {
        let is_due =
            has_written || liveness.is_busy || (self.overrules_kernel && now >= liveness.next_idle_look);
        is_due && Sample::take(socket).is_some_and(|sample| self.judge(liveness, sample, now))
    }

    pub fn judge(&self, liveness: &mut Liveness, sample: Sample, now: Duration) -> bool {
        let tries = u32::from(sample.retransmits) + u32::from(sample.probes);
        liveness.is_busy = sample.has_queued || tries > 0;
        liveness.next_idle_look = now + self.period;
        liveness.outage.take_if(|outage| tries == 0 || now.saturating_sub(sample.quiet) > outage.seen);
        if tries == 0 {
            return false;
        }
        let outage = liveness.outage.get_or_insert_with(|| {
            // Unless the window is shut, some packet leaves within a period of the last answer, by a timer
            // that may be an eighth late.
            let may_be_shut = sample.has_queued && sample.retransmits == 0;
            let age =
                if may_be_shut { Duration::ZERO } else { sample.quiet.saturating_sub(self.period * 9 / 8) };
            let deadline = (now + self.timeout + RECOVERY).saturating_sub(age);
            Outage { seen: now, stage: Stage::Tolerated { deadline } }
        });
        match outage.stage {
            Stage::Tolerated { deadline } if now >= deadline => outage.stage = Stage::AwaitingTry { tries },
            Stage::AwaitingTry { tries: before } if tries != before => {
                outage.stage = Stage::AwaitingAnswer { deadline: now + ROUND_TRIP }
            }
            Stage::AwaitingAnswer { deadline } => return now >= deadline,
            _ => {}
        }
        false
    }
}

/// What is remembered of one connection between two looks.
#[derive(Default)]
pub struct Liveness {
    is_busy: bool,
    next_idle_look: Duration,
    outage: Option<Outage>,
}

struct Outage {
    seen: Duration,
    stage: Stage,
}

enum Stage {
    Tolerated { deadline: Duration },
    AwaitingTry { tries: u32 },
    AwaitingAnswer { deadline: Duration },
}

/// The kernel's view of a connection.
#[derive(Clone, Copy, Debug)]
pub struct Sample {
    pub has_queued: bool,
    /// These two count unanswered packets.
    pub retransmits: u8,
    pub probes: u8,
    /// The time since the other host was last heard.
    pub quiet: Duration,
}

impl Sample {
    /// `None` unless the socket is connected.
    fn take(socket: &Socket) -> Option<Self> {
        const SYN_SENT: u8 = 2;
        const CLOSED: u8 = 7;
        // SAFETY: the structure is plain integers.
        let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
        let (mut len, mut queued) = (size_of_val(&info) as libc::socklen_t, 0 as libc::c_int);
        let socket = socket.as_raw_fd();
        // SAFETY: each call writes at most the size of the variable that it is given.
        let failed = unsafe {
            libc::getsockopt(socket, libc::IPPROTO_TCP, libc::TCP_INFO, (&raw mut info).cast(), &mut len) != 0
                || libc::ioctl(socket, libc::TIOCOUTQ, &mut queued) != 0
        };
        (!failed && !matches!(info.tcpi_state, SYN_SENT | CLOSED)).then(|| Self {
            has_queued: queued > 0,
            retransmits: info.tcpi_retransmits,
            probes: info.tcpi_probes,
            quiet: Duration::from_millis(info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv).into()),
        })
    }
}
