/* The cable, which is one end of a veth pair, and the thread that does the card's work. */
#include "model.h"

#include <linux/if_packet.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

enum { EVERY_PROTOCOL = 3, TAG_LEN = 4, FRAMES_PER_TURN = 4096, REGISTER_CHECK_NS = 50000, LINK_CHECK_MS = 10, GENERATOR_TURNS = 256 };

static int wake_up = -1, wanted_cpu = -1;

static bool is_working(const struct vf *vf)
{
	return vf->bar && !vf->is_removed;
}

void wire_send(struct vf *vf, const uint8_t *frame, unsigned len)
{
	/* A cable says nothing about what becomes of a frame. */
	if (!vf->is_cut)
		send(vf->socket, frame, len, 0);
}

static bool take_frame(struct vf *vf)
{
	static uint8_t buffer[TAG_LEN + LONGEST_FRAME];
	_Alignas(struct cmsghdr) char extra[CMSG_SPACE(sizeof(struct tpacket_auxdata))];
	uint8_t *frame = buffer + TAG_LEN;
	struct msghdr message = { .msg_iov = &(struct iovec){ frame, LONGEST_FRAME }, .msg_iovlen = 1, .msg_control = extra, .msg_controllen = sizeof(extra) };
	ssize_t len = recvmsg(vf->socket, &message, MSG_DONTWAIT);

	if (len < 0)
		return errno == ENETDOWN;
	struct tpacket_auxdata *about = (void *)CMSG_DATA(CMSG_FIRSTHDR(&message));

	if (about->tp_status & TP_STATUS_VLAN_VALID) {
		frame = memmove(buffer, frame, 12);
		put_be16(frame + 12, about->tp_vlan_tpid);
		put_be16(frame + 14, about->tp_vlan_tci);
		len += TAG_LEN;
	}
	if (!vf->is_cut && is_working(vf))
		arrive(vf, frame, len);
	return true;
}

/* Does all that the cards would have done with frames by now. */
void move_frames(void)
{
	EACH_VF(vf)
		if (is_working(vf))
			run_sends(vf);
	EACH_VF(vf) {
		struct tpacket_stats kernel = { 0 };
		int count = 0;

		while (vf->bar && count < FRAMES_PER_TURN && take_frame(vf))
			count++;
		if (count)
			getsockopt(vf->socket, SOL_PACKET, PACKET_STATISTICS, &kernel, &(socklen_t){ sizeof(kernel) });
		vf->now.counts.rx_discards += kernel.tp_drops;
	}
}

static void check_link(struct vf *vf)
{
	struct ifreq request = { 0 };

	strcpy(request.ifr_name, vf->wire);
	if (vf->is_link_up != (!vf->is_cut && !ioctl(vf->socket, SIOCGIFFLAGS, &request) && request.ifr_flags & IFF_RUNNING)) {
		vf->is_link_up ^= true;
		announce_link(vf);
	}
}

void pin_device_thread(int cpu)
{
	wanted_cpu = cpu;
}

/* Returns whether a generator is running. */
static bool take_turn(void)
{
	static uint64_t next_link_check;
	LOCKED;
	bool checks_links = milliseconds() >= next_link_check, is_generating = false;
	cpu_set_t cpus = { 0 };

	if (wanted_cpu >= 0) {
		CPU_SET(wanted_cpu, &cpus);
		sched_setaffinity(0, sizeof(cpus), &cpus);
		wanted_cpu = -1;
	}
	next_link_check = checks_links ? milliseconds() + LINK_CHECK_MS : next_link_check;
	move_frames();
	EACH_VF(vf) {
		if (!is_working(vf))
			continue;
		finish_reset(vf);
		if (checks_links)
			check_link(vf);
		if (!vf->reset_ends)
			run_admin_queue(vf);
		for (int turn = 0; vf->batch && turn < GENERATOR_TURNS && generate(vf); turn++) {
			is_generating = true;
			run_sends(vf);
		}
		run_vectors(vf);
	}
	return is_generating;
}

static void *work(void *unused)
{
	for (;;) {
		struct pollfd watched[1 + MAX_VFS] = { { wake_up, POLLIN, 0 } };
		int count = 1;
		eventfd_t wakes;

		eventfd_read(wake_up, &wakes);
		if (take_turn()) {
			/* The program's other threads share this CPU, and the lock. */
			sched_yield();
			continue;
		}
		EACH_VF(vf)
			if (LOAD(&vf->socket) >= 0)
				watched[count++] = (struct pollfd){ vf->socket, POLLIN, 0 };
		/* A store to a register in memory wakes nobody. */
		ppoll(watched, count, count > 1 ? &(struct timespec){ 0, REGISTER_CHECK_NS } : NULL, NULL);
	}
	return unused;
}

static void start_device_thread(void)
{
	sigset_t all, before;
	pthread_t thread;

	wake_up = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before);
	pthread_create(&thread, NULL, work, NULL);
	pthread_sigmask(SIG_SETMASK, &before, NULL);
}

int plug(struct vf *vf)
{
	struct sockaddr_ll address = { AF_PACKET, htobe16(EVERY_PROTOCOL), .sll_ifindex = if_nametoindex(vf->wire) };
	int wire = socket(AF_PACKET, SOCK_RAW | SOCK_CLOEXEC, 0), on = 1, room = 32 << 20;

	if (wake_up < 0)
		start_device_thread();
	setsockopt(wire, SOL_SOCKET, SO_RCVBUFFORCE, &room, sizeof(room));
	setsockopt(wire, SOL_PACKET, PACKET_AUXDATA, &on, sizeof(on));
	setsockopt(wire, SOL_PACKET, PACKET_IGNORE_OUTGOING, &on, sizeof(on));
	if (!address.sll_ifindex || bind(wire, (struct sockaddr *)&address, sizeof(address))) {
		complain(vf, "cannot plug into %s", vf->wire);
		close(wire);
		return -1;
	}
	STORE(&vf->socket, wire);
	check_link(vf);
	return eventfd_write(wake_up, 1);
}

void unplug(struct vf *vf)
{
	close(vf->socket);
	STORE(&vf->socket, -1);
}
