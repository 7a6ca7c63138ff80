/* The cable, which is one end of a veth pair, and the thread that does the device's work. */
#include "model.h"

#include <fcntl.h>
#include <linux/if_packet.h>
#include <linux/virtio_net.h>
#include <poll.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

enum { EVERY_PROTOCOL = 3, LINK_CHECK_NS = 20000000, DOORBELL_CHECK_NS = 50000, TAG_LEN = 4, FRAMES_PER_TURN = 4096 };

bool softnic_command(const char *);
static int doorbell = -1, control = -1;

static bool has_carrier(const struct device *device)
{
	struct ifreq request = { 0 };

	/* One that was given no wire has a link to nowhere. */
	if (device->cut || !*device->wire)
		return !device->cut;
	strcpy(request.ifr_name, device->wire);
	return device->socket >= 0 && !ioctl(device->socket, SIOCGIFFLAGS, &request) && request.ifr_flags & IFF_RUNNING;
}

void wire_send(struct device *device, const uint8_t *frame, unsigned len)
{
	struct virtio_net_hdr plain = { 0 };
	struct iovec parts[] = { { &plain, sizeof(plain) }, { (void *)frame, len } };

	/* A cable says nothing about what becomes of a frame. */
	if (device->socket >= 0)
		sendmsg(device->socket, &(struct msghdr){ .msg_iov = parts, .msg_iovlen = 2 }, 0);
}

/* A veth leaves segmentation to the receiver, but no real wire carries such a packet. */
static void steer_pieces(struct device *device, const uint8_t *whole, unsigned len, unsigned size)
{
	static uint8_t piece[MAX_FRAME];
	struct headers at = parse(whole, len);
	bool tcp = at.protocol == 6;
	unsigned headers = at.l4 + (tcp ? 4 * (whole[at.l4 + 12] >> 4) : 8);

	for (unsigned done = 0; at.l4 && headers + done < len; done += size) {
		bool last = len - headers - done <= size;
		unsigned end = last ? len - done : headers + size;
		uint8_t *transport = piece + at.l4;

		memcpy(piece, whole, headers);
		memcpy(piece + headers, whole + headers + done, end - headers);
		if (at.type == 0x0800)
			put_be16(piece + at.l3 + 2, end - at.l3);
		else
			put_be16(piece + at.l3 + 4, end - at.l3 - 40);
		if (tcp) {
			uint32_t sequence = ((uint32_t)be16_at(transport + 4) << 16 | be16_at(transport + 6)) + done;

			put_be16(transport + 4, sequence >> 16);
			put_be16(transport + 6, sequence);
			transport[13] &= last ? 0xff : ~0x09; /* FIN and PSH */
		} else {
			put_be16(transport + 4, end - at.l4);
		}
		fill_checksums(piece, end);
		steer(device, NULL, piece, end);
	}
}

static bool take_frame(struct device *device)
{
	static uint8_t buffer[TAG_LEN + MAX_FRAME];
	_Alignas(struct cmsghdr) char extra[CMSG_SPACE(sizeof(struct tpacket_auxdata))];
	struct virtio_net_hdr offload;
	uint8_t *frame = buffer + TAG_LEN;
	struct iovec parts[] = { { &offload, sizeof(offload) }, { frame, MAX_FRAME - TAG_LEN } };
	struct msghdr message = { .msg_iov = parts, .msg_iovlen = 2, .msg_control = extra, .msg_controllen = sizeof(extra) };
	ssize_t len = recvmsg(device->socket, &message, MSG_DONTWAIT) - sizeof(offload);

	if (len < 0)
		return errno != EAGAIN;
	struct tpacket_auxdata *about = (void *)CMSG_DATA(CMSG_FIRSTHDR(&message));

	if (about->tp_status & TP_STATUS_VLAN_VALID) {
		frame = memmove(buffer, frame, 12);
		put_be16(frame + 12, about->tp_vlan_tpid);
		put_be16(frame + 14, about->tp_vlan_tci);
		len += TAG_LEN;
	}
	if (offload.gso_type && offload.gso_size) {
		steer_pieces(device, frame, len, offload.gso_size);
		return true;
	}
	if (offload.flags & VIRTIO_NET_HDR_F_NEEDS_CSUM)
		fill_checksums(frame, len);
	steer(device, NULL, frame, len);
	return true;
}

/* Does all that a device would have done by now. */
void catch_up(void)
{
	for (struct device *device = devices; device < devices + device_count; device++)
		EACH(struct context, context, device->removed ? NULL : device->contexts) {
			watch_direct_rings(context);
			EACH(struct qp, qp, context->qps)
				qp->ibv.qp_type == IBV_QPT_RAW_PACKET ? run_sends(context, qp) : run_messages(qp);
		}
	for (struct device *device = devices; device < devices + device_count; device++) {
		struct tpacket_stats kernel = { 0 };

		if (!device->removed && device->link_up != has_carrier(device))
			raise_port_event(device, (device->link_up ^= 1) ? IBV_EVENT_PORT_ACTIVE : IBV_EVENT_PORT_ERR);
		if (device->socket < 0 || device->removed)
			continue;
		for (int i = 0; i < FRAMES_PER_TURN && take_frame(device); i++)
			continue;
		getsockopt(device->socket, SOL_PACKET, PACKET_STATISTICS, &kernel, &(socklen_t){ sizeof(kernel) });
		count_drops(device, kernel.tp_drops);
	}
}

static void obey_control(void)
{
	char lines[512] = "", *rest = lines;

	if (control >= 0 && read(control, lines, sizeof(lines) - 1) > 0)
		for (char *line; (line = strtok_r(rest, "\n", &rest));)
			if (!softnic_command(line))
				fprintf(stderr, "softnic: cannot do `%s`\n", line);
}

static void *work(void *unused)
{
	for (;;) {
		struct pollfd watched[2 + MAX_DEVICES] = { { doorbell, POLLIN, 0 }, { control, POLLIN, 0 } };
		int count = 2;
		eventfd_t rings;

		eventfd_read(doorbell, &rings);
		{
			LOCKED;
			obey_control();
			catch_up();
			for (int i = 0; i < device_count; i++)
				watched[count++] = (struct pollfd){ devices[i].removed ? -1 : devices[i].socket, POLLIN, 0 };
		}
		/* A store to a doorbell in memory wakes nobody. */
		ppoll(watched, count, &(struct timespec){ 0, model.has_direct_rings ? DOORBELL_CHECK_NS : LINK_CHECK_NS }, NULL);
	}
	return unused;
}

void wake_device_thread(void)
{
	eventfd_write(doorbell, 1);
}

static void start_device_thread(void)
{
	sigset_t all, before;
	pthread_t thread;

	doorbell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
	control = open(getenv("SOFTNIC_CONTROL") ?: "", O_RDWR | O_CLOEXEC | O_NONBLOCK);
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before);
	pthread_create(&thread, NULL, work, NULL);
	pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static int open_wire(const char *name)
{
	struct sockaddr_ll address = { AF_PACKET, htobe16(EVERY_PROTOCOL), .sll_ifindex = if_nametoindex(name) };
	int wire = address.sll_ifindex ? socket(AF_PACKET, SOCK_RAW | SOCK_CLOEXEC, 0) : -1, on = 1, room = 32 << 20;

	if (wire < 0)
		return -1;
	setsockopt(wire, SOL_SOCKET, SO_RCVBUFFORCE, &room, sizeof(room));
	setsockopt(wire, SOL_PACKET, PACKET_VNET_HDR, &on, sizeof(on));
	setsockopt(wire, SOL_PACKET, PACKET_AUXDATA, &on, sizeof(on));
	setsockopt(wire, SOL_PACKET, PACKET_IGNORE_OUTGOING, &on, sizeof(on));
	return bind(wire, (struct sockaddr *)&address, sizeof(address)) ? (close(wire), -1) : wire;
}

int plug(struct device *device)
{
	if (doorbell < 0)
		start_device_thread();
	if (!device->users && *device->wire && (device->socket = open_wire(device->wire)) < 0) {
		fprintf(stderr, "softnic: cannot plug into %s: %m\n", device->wire);
		return ENODEV;
	}
	device->users++;
	device->link_up = has_carrier(device);
	wake_device_thread();
	return 0;
}

void unplug(struct device *device)
{
	if (--device->users || device->socket < 0)
		return;
	close(device->socket);
	device->socket = -1;
	wake_device_thread();
}
